"""What the tests of several proofs share."""

from dataclasses import replace


def altered(certificate, **changes):
    return replace(certificate, data={**certificate.data, **changes})
