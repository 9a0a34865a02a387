"""Lets the site's search run when the pages are opened from files."""

import json
import pathlib

# A browser starts no worker from a file, but it does from a blob.
SCRIPT = """window.Worker = class extends Worker {
  constructor() {
    super(URL.createObjectURL(new Blob([%s], { type: "text/javascript" })));
  }
};
"""


def on_post_build(config):
    site = pathlib.Path(config.site_dir)
    [worker] = site.glob("assets/javascripts/workers/search.*.js")
    [script] = config.extra["polyfills"]
    (site / script).write_text(SCRIPT % json.dumps(worker.read_text(encoding="utf-8")), encoding="utf-8")
