"""Turns the errors of obstore into `OSError`s in words of our own.

Its messages quote requests and answers, which may hold a key or a token. So nothing is taken from them but the HTTP
status and the name of the error.
"""

import re

_CREDENTIAL_REQUESTS = r"/latest/(api|meta-data)/|computeMetadata|token request|AssumeRoleWithWebIdentity"
_PASSING = {"InternalError", "RequestTimeout", "ServiceUnavailable", "SlowDown"}
_REFUSALS = {"AccessDenied", "ExpiredToken", "InvalidToken"}
_SETTINGS = {"s3": "AWS_*", "gs": "GOOGLE_*"}


def translated(error: Exception, verb: str, path: str) -> OSError:
    """Returns the error to raise for a request that has failed to `verb` the object or folder at `path`."""
    text = str(error).partition("\n\nDebug source")[0]
    status = int(found[1]) if (found := re.search(r"status code: (\d{3})", text)) else None
    code = found[1] if (found := re.search(r"(?:<Code>|\(code: )([A-Za-z]{1,60})[<)]", text)) else None
    answer = " ".join(str(part) for part in (status, code) if part)
    scheme, _, bucket = path.split("/")[:3]
    settings = _SETTINGS[scheme.rstrip(":")]
    if re.search(_CREDENTIAL_REQUESTS, text):
        return ConnectionError(f"no credentials could be fetched; check the {settings} variables")
    if code == "NoSuchBucket":
        return OSError(f"The bucket {bucket!r} of {path} does not exist. Create it, or correct the URL.")
    if isinstance(error, FileNotFoundError):
        return FileNotFoundError(f"{path} does not exist.")
    if status in (409, 412):
        return FileExistsError(f"Another writer has changed {path}.")
    if status in (401, 403) or code in _REFUSALS:
        return PermissionError(
            f"No permission to {verb} {path} ({answer}). Check the credentials that the {settings} variables or "
            "the machine's role give. A run lists, reads, writes and deletes objects, and a reader lists and reads."
        )
    if status == 301 or code == "AuthorizationHeaderMalformed" or "redirect without LOCATION" in text:
        return OSError(f"The bucket {bucket!r} of {path} is in another region. Set AWS_REGION to that one.")
    if status in (408, 429, 500, 502, 503, 504) or code in _PASSING:
        return ConnectionError(f"the server answered {answer}")
    if answer:
        return OSError(f"Could not {verb} {path}: the server answered {answer}.")
    if "builder error" in text:
        return unusable_settings(path)
    if "Could not parse path" in text or "invalid path" in text:
        return OSError(f"{path} has or holds a name with an empty part, `.`, `..` or a control character.")
    if "certificate" in str(error).lower():
        return ConnectionError("the server's certificate was not accepted")
    return ConnectionError("no answer came" if "TimedOut" in str(error) else "the connection failed")


def unusable_settings(path: str) -> OSError:
    settings = _SETTINGS[path.partition(":")[0]]
    return OSError(
        f"Could not open {path}: one of the {settings} variables, or the file of credentials that one names, is "
        "not valid."
    )
