"""Editing of saved model files."""

import hashlib
import json


def rewrite_model_file(path, edit):
    """Call `edit` on the file's JSON document, and write it back with a valid checksum."""
    document = json.loads(path.read_text())
    edit(document)
    body = {key: document[key] for key in ("estimator", "model")}
    digest = hashlib.sha256(json.dumps(body, sort_keys=True, separators=(",", ":")).encode()).hexdigest()
    path.write_text(json.dumps(document | {"sha256": digest}))
