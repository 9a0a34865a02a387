"""The names whose values are left out of a description."""

from stationkeep.session.experiment.digests import noise


def test_a_secret_is_left_out_and_a_special_token_is_not():
    secrets, settings = (
        ["token", "hf_token", "_api_key"],
        ["mask_token", "pad_token", "_eos_token", "label_key"],
    )
    assert [name for name in secrets + settings if noise.is_ignored_name(name, in_data=False)] == secrets
