"""What is hidden, what stays readable, and that a run stores no credential."""

import json
import re
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

import resumable as rs
from resumable.storage.plain_values import flatten
from resumable.storage.secrets import HIDDEN, Redactor
from tests.support import toy
from tests.support.errors import in_order, raises

SECRET = "dummy-5ecret-4711"
SECRET_NAMES = """
    token TOKEN hub.token wandb_key wandb.key Authorization headers.Proxy-Authorization HUGGINGFACE_TOKEN
    HuggingFaceToken
    X-Api-Key apiKey api_key password db_pass db_pwd passphrase client_secret AWS_SECRET_ACCESS_KEY aws_access_key_id
    openai_key slack_webhook_url github_pat auth Cookie acme_token credentials.user api_keys.acme storage_options.key
""".split()  # noqa: SIM905
ORDINARY = {
    "max_tokens": 12345678,
    "pad_token": "<pad>",
    "eos_token": "<|end_of_text_128001|>",
    "unk_token": "unknown_word_000001",
    "mask_token_id": 103,
    "trigger_token": "sks",
    "tokenizer": "bert-base-uncased",
    "tokens": ["token", "password", "key"],
    "token": 50256,
    "mask.token": "[MASK]",
    "use_auth_token": True,
    "hf_token": None,
    "sort_key": "duration",
    "data.key": "input_features_16khz",
    "cache_key": "0cc175b9c0f1b6a831c399e269772661",
    "teacher_key": "model_ema_0999",
    "monkey": "0cc175b9c0f1b6a831c399e269772661",
    "first_pass": "greedy",
    "loss_weights.secret": 0.5,
    "author": "somebody",
    "pwd": "/home/somebody",
    "prompt": "Predict the next token: cat. Answer key: B. The secret: be kind. Bearer of news.",
    "data": "https://data.invalid/a@b?split=train&key=part-000001.tar&max_tokens=5",
    "container": "abfs://speech@account.invalid/a",
    "revision": "hf://gpt2@main",
    "line": "train.py --pad_token <pad> --max_tokens=5 --sort-key length --use_auth_token data --token --lr 3",
    "argv": ["--eos_token", "</s>", "--key", "text", "--no-auth", "data", "--token", "--lr", "3"],
    "repr": "Options(pad_token='<pad>', token=None, key='text', max_tokens=5)",
}
WITHIN_TEXT = {
    "https://@@git.invalid/a.git": "https://(hidden)@git.invalid/a.git",
    "redis://:@@host:1/2": "redis://(hidden)@host:1/2",
    "https://h.invalid/x?api_key=@&split=a": "https://h.invalid/x?api_key=(hidden)&split=a",
    "https://h.invalid/x?a=1&key=@": "https://h.invalid/x?a=1&key=(hidden)",
    "https://h.invalid/x?sig=@&a=1": "https://h.invalid/x?(hidden)&a=1",
    "train.py --token @ --lr 3": "train.py --token (hidden) --lr 3",
    "train.py --wandb-key=@ --lr 3": "train.py --wandb-key=(hidden) --lr 3",
    "train.py --password 'a @' --lr 3": "train.py --password '(hidden)' --lr 3",
    "HF_TOKEN=@ python train.py": "HF_TOKEN=(hidden) python train.py",
    "hub.token=@,lr=3": "hub.token=(hidden),lr=3",
    "Client(token='@', retries=3)": "Client(token='(hidden)', retries=3)",
    "Client(auth=('me', '@'), retries=3)": "Client(auth=(hidden), retries=3)",
    "Client(retries=3, api_key=@)": "Client(retries=3, api_key=(hidden))",
    '{"token": "a\\"@", "lr": 3}': '{"token": "(hidden)", "lr": 3}',
    '"{\\"token\\": \\"@\\", \\"lr\\": 3}"': '"{\\"token\\": \\"(hidden)\\", \\"lr\\": 3}"',
    "Command ['get', '--token', '@', 'x'] failed": "Command ['get', '--token', '(hidden)', 'x'] failed",
    "curl -H 'Authorization: Basic @' x": "curl -H 'Authorization: Basic (hidden)' x",
    "401 for Bearer @": "401 for Bearer (hidden)",
    "Invalid token: @": "Invalid token: (hidden)",
}


def with_secret(template, secret=SECRET):
    return template.replace("@", secret, 1)


@pytest.mark.parametrize("name", SECRET_NAMES)
def test_a_value_under_a_credentials_name_is_hidden(name):
    nested = SECRET
    for key in reversed(name.split(".")):
        nested = {key: nested}
    assert flatten("config", Redactor(None).value(nested)) == {f"config.{name}": HIDDEN}
    assert Redactor(None).value({f"config.{name}": SECRET}) == {f"config.{name}": HIDDEN}


def test_ordinary_settings_stay_as_they_are():
    assert Redactor(None).value(ORDINARY) == ORDINARY


@pytest.mark.parametrize(("template", "expected"), WITHIN_TEXT.items())
def test_within_text_only_the_credential_is_hidden(template, expected):
    assert Redactor(None).text(with_secret(template)) == expected
    assert Redactor(None).value({"note": with_secret(template)}) == {"note": expected}
    assert Redactor(None).text(expected) == expected


def test_numbers_commands_keys_and_copies():
    config = {
        "copy": f"sent {SECRET}",
        "argv": ["--token", SECRET, "--password=two words", "--lr", "3"],
        "password": 1234,
        "token": 987654321,
        "weights": {"https://a:b@h.invalid": 1, "https://a:c@h.invalid": 2},
        "bare": "hf_" + "x" * 34,
    }
    assert Redactor(None).value(config) == {
        "copy": "sent (hidden)",
        "argv": ["--token", HIDDEN, "--password=(hidden)", "--lr", "3"],
        "password": HIDDEN,
        "token": HIDDEN,
        "weights": {"https://(hidden)@h.invalid": 1, "https://(hidden)@h.invalid #2": 2},
        "bare": HIDDEN,
    }


def test_a_password_that_is_a_word_is_hidden_in_messages_but_frees_no_setting():
    redactor = Redactor(None)
    assert redactor.value({"password": "postgres", "source": "postgres"}) == {"password": HIDDEN, "source": "postgres"}
    assert redactor.text("postgres is wrong") == "(hidden) is wrong"


def test_the_environments_credentials_are_known(monkeypatch):
    monkeypatch.setenv("HUGGINGFACE_TOKEN", SECRET)
    monkeypatch.setenv("PAD_TOKEN", "padding-000001")
    assert Redactor(None).value([SECRET, "padding-000001"]) == [HIDDEN, "padding-000001"]


def as_format_1_stored(value, name):
    """The rules by which the first release hid a config's strings."""
    names = (
        r"(secret|passw(or)?d|credentials?|(secret|api|access|account|private)_?key(_id)?|connection_string"
        r"|(hf|hub|wandb|github|auth|access|session|api|sas|bearer)_?token)$"
    )
    in_url = r"(?<=://)[^/\s:@]+:[^\s@]+(?=@)|(?<=[?&])(?:[\w-]*(?:signature|credential|token)|sig)=[^&\s]+"
    if isinstance(value, list):
        return [as_format_1_stored(item, name) for item in value]
    if not isinstance(value, str):
        return value
    is_secret = re.search(names, name, re.I) or ".storage_options." in name
    return HIDDEN if is_secret else re.sub(in_url, HIDDEN, value, flags=re.I)


PHRASES = st.builds(with_secret, st.sampled_from(list(WITHIN_TEXT)), st.sampled_from([SECRET, "x", "a:b", "7"]))
WORDS = st.sampled_from(["--token", "--lr", "3", "", "None", "https://h:80/a@b", "?pad_token=x", ORDINARY["line"]])
STRINGS = st.lists(PHRASES | WORDS, max_size=3).map(" ".join)
LEAVES = STRINGS | st.integers() | st.none() | st.booleans()
NAMES = st.sampled_from([*SECRET_NAMES, *ORDINARY]).map("config.{}".format)


@given(st.dictionaries(NAMES, LEAVES | st.lists(LEAVES, max_size=4), max_size=4))
def test_raw_stored_and_hidden_settings_all_come_out_alike(settings):
    redactor = Redactor(None)
    hidden = redactor.value(settings)
    assert redactor.value(hidden) == hidden
    assert Redactor(None).value(hidden) == hidden
    assert redactor.value({name: as_format_1_stored(value, name) for name, value in settings.items()}) == hidden


@pytest.mark.parametrize(
    "piece", ["a", "://a:b", "?token", "a_token=", "key='", "key=(", "--token ", "Bearer a", "sk-", "https://a@", "a-"]
)
def test_the_time_is_linear_in_a_strings_length(piece):
    text = "= @ " + piece * (100_000 // len(piece))
    began = time.process_time()
    Redactor(None).value({"note": text, "acme_key": text, "acme_token": text, text: 1})
    assert time.process_time() - began < 5


def test_the_time_is_linear_in_the_number_of_secrets():
    began = time.process_time()
    Redactor(None).value([{"token": f"{SECRET}{n}", "note": f"note {n}"} for n in range(20_000)])
    assert time.process_time() - began < 10


class Noting(rs.Tracker):
    def open(self, opening):
        self.settings = dict(opening.settings)


def test_a_run_stores_no_credential_and_resumes_with_new_ones(tmp_path, capsys):
    def config(secret, **more):
        named = dict.fromkeys(SECRET_NAMES, secret)
        return named | {"notes": [with_secret(each, secret) for each in WITHIN_TEXT], "pad_token": "<pad>"} | more

    def fail(run):
        if run.progress.step == 2:
            raise ValueError(f"The server refused {SECRET}.")

    tracker = Noting()
    options = {"config": config(SECRET), "trackers": [tracker], "verbose": True}
    with pytest.raises(ValueError):
        toy.train(tmp_path, run=options, before=fail, save_every=1)
    with raises(rs.SettingsChanged, in_order("pad_token", "<pad>", "<p>")) as refusal:
        toy.train(tmp_path, run={"config": config(SECRET, pad_token="<p>", line=f"x --token {SECRET}")})
    toy.train(tmp_path, run={"config": config("dummy-r0tated-4712")}, max_steps=3)

    stored = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    shown = f"{refusal.value} {capsys.readouterr()} {json.dumps(tracker.settings)}"
    assert b"The server refused (hidden)." in stored
    assert b"dummy-" not in stored + shown.encode()
