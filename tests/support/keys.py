"""Named keys whose secret is their name."""

from tokenmill.config.keys import KeySettings, hash_of


def named_key(name, **settings):
    return KeySettings(name=name, sha256=hash_of(name.encode()), **settings)


def bearer(secret):
    return {"Authorization": f"Bearer {secret}"}
