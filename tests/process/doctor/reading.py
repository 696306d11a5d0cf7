"""Findings, in the forms that the tests compare."""


def codes(diagnosis):
    """In their order, with ! after an error."""
    return " ".join(finding.code + "!" * (finding.severity == "error") for finding in diagnosis.findings)


def told(finding):
    return "\n".join((finding.message, *finding.evidence, finding.fix))


def skipped(diagnosis):
    return {each.check for each in diagnosis.skipped}
