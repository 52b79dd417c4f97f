from scripts import walkthrough


def test_the_walkthrough_shows_the_compilers_present_output():
    page = walkthrough.PAGE.read_text("utf-8")
    assert page == walkthrough.regenerated(page), "run `make walkthrough`, and reread the page"
