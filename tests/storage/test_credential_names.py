"""Credentials under less usual names and in less usual places, and the settings that resemble them."""

import pytest

from resumable.storage.plain_values import flatten
from resumable.storage.secrets import HIDDEN, Redactor

SECRET = "Zq8dummy7Xw2secret9Lk4"


def holders(secret):
    return {
        "header pairs": {"headers": [["Accept", "text/plain"], ["Authorization", f"Basic {secret}"]]},
        "metadata pairs": {"metadata": [["x-api-key", secret]]},
        "pairs in a repr": {"client": f"Client(headers=[('x-api-key', '{secret}')])"},
        "service last": {"api_key_openai": secret},
        "unknown service last": {"api_key_acme": secret},
        "numbered": {"api_key_2": secret},
        "numbered without a gap": {"password2": secret},
        "upper case": {"TOKEN_HF": secret},
        "plural": {"hf_tokens": [secret]},
        "header": {"auth_header": f"Basic {secret}"},
        "wrapped": {"token": {"value": secret}},
        "run together": {"wandbkey": secret},
        "in doubt": {"session_key": secret},
        "option": {"argv": ["--api_key_2", secret]},
        "command": {"line": f"TOKEN_HF={secret} train.py"},
        "jwt": {"url": f"https://h.invalid/f?jwt={secret}&split=a"},
        "bare jwt": {"note": f"eyJhbGciOiJub25lIn0.eyJzdWIiOiJkdW1teSJ9.{secret}"},
        "code": {"url": f"https://h.invalid/f?a=1&code={secret}%3D%3D"},
        "webhook": {"notify": f"https://hooks.slack.com/services/T000/B000/{secret}"},
    }


@pytest.mark.parametrize("holder", holders(SECRET))
def test_a_credential_is_hidden_and_may_be_rotated(holder):
    config = holders(SECRET)[holder]
    hidden = Redactor(None).value(config)
    assert SECRET not in str(hidden)
    assert Redactor(None).value(holders("Rt5dummy1Yb6rotated3Mn8")[holder]) == hidden
    assert Redactor(None).value(hidden) == hidden
    # A run that has stored it in the open is compared in this form.
    assert Redactor(None).value(flatten("config", config)) == flatten("config", hidden)


@pytest.mark.parametrize("name", ["api_key_2", "password_db", "token.value"])
def test_a_short_credential_is_hidden_where_the_name_leaves_no_doubt(name):
    assert Redactor(None).value({name: "dummy"}) == {name: HIDDEN}


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("session_key", "SessionId"),
        ("point_cloud_key", "xyz"),
        ("model.registry_key", "resnet50"),
        ("registry_key", "wav2vec2_base_960h"),
        ("api_key_env", "OPENAI_API_KEY_2"),
        ("api_key_file", "keys/a1b2c3d4e5f6"),
        ("token_model", "sentencepiece_bpe_32000"),
        ("token_budget", 1_000_000_000_000),
        ("token_1", "cat"),
        ("token.dropout", "0.1"),
        ("openai_tokens", 1_000_000_000_000),
        ("session_keys", ["SessionId", "UserId"]),
        ("key_value_heads", 8),
        ("auth_header", "X-Api-Key"),
        ("password_length", 12),
        ("levels", [["token", "sentence"], ["password", "label"]]),
        ("url", "https://h.invalid/f?code=en_US&zipcode=a1b2c3d4e5f6"),
    ],
)
def test_a_setting_that_resembles_a_credential_stays_readable(name, value):
    assert Redactor(None).value({name: value}) == {name: value}
