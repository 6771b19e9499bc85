"""Signing in with the `kaggle` client, and turning its failures into errors that hold no credentials."""

import base64
import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from pathlib import Path
from typing import Any

from kitlib._errors import KitError
from kitlib._optional import require
from kitlib.kaggle.checks import Checks

_VARIABLES = ("KAGGLE_API_TOKEN", "KAGGLE_USERNAME", "KAGGLE_KEY")
_CLIENT = "kaggle.api.kaggle_api_extended"
_SIGN_IN = (
    "Make a token at https://www.kaggle.com/settings/api, and put it in the environment variable "
    "KAGGLE_API_TOKEN or the file ~/.kaggle/access_token. On Colab, add it under Secrets (the key icon) as "
    "KAGGLE_API_TOKEN and switch on notebook access. KAGGLE_USERNAME with KAGGLE_KEY, or kaggle.json, "
    "work too."
)


@contextmanager
def session(action: str, *, competition: str | None = None, anonymous: bool = False) -> Iterator[Any]:
    """Yield a signed-in `KaggleApi`. Any failure in the block reads "Could not <action>: ..."."""
    api = None
    secrets = _colab_secrets()
    try:
        with _signing_in(secrets):
            api = _new_client()
            with suppress(SystemExit, NameError, ValueError):  # Its three ways to say "no credentials".
                api.authenticate()
        if not anonymous and not _username(api):
            raise KitError(f"Could not {action}: no valid Kaggle credentials were found. {_SIGN_IN}")
        yield api
    except Exception as error:
        message = str(error)
        if not isinstance(error, KitError):
            message = f"Could not {action}: {_explain(error, competition, bool(api and _username(api)))}"
        for secret in credentials(api, secrets):
            message = message.replace(secret, "***")
        raise KitError(message) from None  # The client's own exceptions can quote a header.


def full_name(api: Any, name: str) -> str:
    return name if "/" in name else f"{_username(api)}/{name}"


def _username(api: Any) -> str:
    values = api.config_values
    return values.get("username", "") if values.get("key") or values.get("token") else ""


def credentials(api: Any, secrets: dict[str, str] | None = None) -> set[str]:
    """Every form in which a key or token could appear in text."""
    values = {**os.environ, **(secrets or {}), **(api.config_values if api else {})}
    found = [values.get(name) for name in ("KAGGLE_API_TOKEN", "KAGGLE_KEY", "token", "key")]
    if values.get("key"):
        found.append(base64.b64encode(f"{values.get('username')}:{values['key']}".encode()).decode())
    if api:
        with suppress(OSError, ValueError):
            found.append(sys.modules[_CLIENT].get_access_token_from_env()[0])
    return {word for text in found if text for word in str(text).split()}


def http_status(error: BaseException) -> int | None:
    if (response := getattr(error, "response", None)) is None:
        return None
    return _body(response).get("code") or response.status_code  # Some errors come inside a 200.


def _body(response: Any) -> dict[str, Any]:
    with suppress(ValueError, AttributeError):
        body = response.json()
        return dict(body.get("error") if isinstance(body.get("error"), dict) else body)
    return {}


def _colab_secrets() -> dict[str, str]:
    """The credentials among Colab's secrets, unless the environment has its own."""
    on_colab = "google.colab" in sys.modules and "KAGGLE_KERNEL_RUN_TYPE" not in os.environ
    if not on_colab or os.environ.get("KAGGLE_API_TOKEN") or os.environ.get("KAGGLE_KEY"):
        return {}
    secrets = {}
    for name in _VARIABLES:
        with suppress(Exception):  # Not defined, not shared with this notebook, or no browser to ask.
            secrets[name] = require("google.colab.userdata", "Reading secrets").get(name).strip()
    return secrets


@contextmanager
def _signing_in(secrets: dict[str, str]) -> Iterator[None]:
    """The client reads secrets only from the environment, where `!env` would show them if they stayed."""
    changes = {**secrets, "VERBOSE": "", "VERBOSE_OUTPUT": ""}  # A verbose client prints its headers.
    environment = dict(os.environ)
    stdin = sys.stdin
    try:
        os.environ.update(changes)
        sys.stdin = io.StringIO()  # Without credentials the client calls exit(), which closes stdin.
        with redirect_stdout(io.StringIO()):
            yield
    finally:
        sys.stdin = stdin
        for name in os.environ.keys() - environment.keys():
            del os.environ[name]
        os.environ.update(environment)


def _new_client() -> Any:
    # Importing `kaggle` signs in, and in 2.0.2 a failure ends the import. Its classes are loaded by then.
    with suppress(Exception, SystemExit):
        require(_CLIENT, "Talking to Kaggle")
    client = require(_CLIENT, "Talking to Kaggle").KaggleApi
    api = type("CheckedApi", (Checks, client), {})()
    api.config_values = {}
    api.args = [argument for argument in api.args if argument != "--verbose"]
    if not os.path.exists(api.config):  # The path was fixed at import, perhaps before ~/.kaggle was made.
        api.config = str(Path.home() / ".kaggle" / "kaggle.json")
    return api


def _explain(error: Exception, competition: str | None, signed_in: bool) -> str:
    # The client rewords a refused request for a notebook's status as a ValueError.
    cause: Any = error.__context__ if isinstance(error, ValueError) and error.__context__ else error
    status = http_status(cause)
    if status is None:
        kinds = {kind.__name__ for kind in type(error).__mro__}
        if kinds & {"ConnectionError", "Timeout", "ChunkedEncodingError"}:
            internet = "in a Kaggle notebook, switch on Internet in the session options"
            return f"the connection to Kaggle failed. Check the network ({internet}) and try again."
        if str(error).startswith("Upload unsuccessful"):
            return "the upload failed. Run the same call again."
        return f"the client stopped with {type(error).__name__}: {error}. Correct that and try again."

    said = _body(cause.response).get("message")
    answer = f"Kaggle answered {status}" + (f" ({said})" if said else "")
    if status == 429:
        wait = cause.response.headers.get("Retry-After", "")
        pause = f"{wait} seconds" if wait.isdigit() else "some minutes"
        many = "To get many files, download the whole set in one call."
        return f"{answer}, its rate limit. Wait {pause} and run the same call again. {many}"
    if status == 401 or (status == 403 and not signed_in):
        return f"{answer}: the credentials are missing, wrong or expired. {_SIGN_IN}"
    if status == 403 and competition:
        return f"{answer}. Accept the rules at https://www.kaggle.com/competitions/{competition}/rules first."
    if status in (403, 404):
        return f"{answer}. Check the names against the page's address, and that your account may open it."
    if status >= 500:
        return f"{answer}. The fault is on Kaggle's side: try again later."
    return f"{answer}. Correct that and try again."
