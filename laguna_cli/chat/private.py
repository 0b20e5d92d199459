"""Recognises the files that hold keys and passwords, which go to the model only when they are named."""

import re

from laguna_cli.chat.ignore import patterns

_NAMES = """
    *.env .env.* .envrc .netrc .npmrc .pypirc .pgpass .htpasswd .git-credentials credentials credentials.json
    *.pem *.key *.p12 *.pfx *.jks *.keystore *.ppk *.kdbx id_rsa id_dsa id_ecdsa id_ed25519 *.tfvars *.tfstate
    secrets.json secrets.toml secrets.yaml secrets.yml client_secret*.json
"""
_SPEC = patterns(_NAMES.split())
# The first line of a PEM or PGP key and the start of its body, also inside a JSON string.
_PRIVATE_KEY = re.compile(
    r"PRIVATE KEY(?: BLOCK)?-----(?:\s|\\[rn]){1,80}(?:[A-Za-z0-9+/]{40}|(?:Proc-Type|Version|Comment):)"
)


def has_key_name(name: str) -> bool:
    return _SPEC.match_file(name.lower())


def holds_key(text: str) -> bool:
    return _PRIVATE_KEY.search(text) is not None
