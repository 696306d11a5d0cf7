from tests.generate import ROOT, generated


def test_generated_files_are_up_to_date():
    stale = [path for path, text in generated().items() if not path.exists() or path.read_text() != text]
    assert [str(path.relative_to(ROOT)) for path in stale] == [], "run `make generate`"
