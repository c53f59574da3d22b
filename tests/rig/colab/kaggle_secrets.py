"""Kaggle's secrets, after Kaggle/docker-python.

$FAKE_COLAB/secrets.json plays the service: the attached secrets, an HTTP status, "off" or "slow".
"""

import json
import os
from urllib.error import HTTPError, URLError

from google.colab import _message


class CredentialError(Exception):
    pass


class BackendError(Exception):
    pass


class UserSecretsClient:
    def __init__(self):
        if "KAGGLE_USER_SECRETS_TOKEN" not in os.environ:
            raise CredentialError("no token")

    def get_secret(self, label):
        _message.record(f"secret:{label}")
        secrets = json.loads(_message.control("secrets.json").read_text())
        if secrets in ("off", "slow"):
            raise ConnectionError("no answer") from URLError(TimeoutError() if secrets == "slow" else OSError())
        if isinstance(secrets, int) or label not in secrets:
            # The real client catches URLError first, which every HTTPError is.
            status = secrets if isinstance(secrets, int) else 400
            raise ConnectionError("no answer") from HTTPError("", status, "refused", None, None)
        if secrets[label] is None:  # a 200 that does not say `wasSuccessful`
            raise BackendError("unexpected response")
        return secrets[label]
