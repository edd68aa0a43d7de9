from chunkstore.progress import track


def test_a_bar_shows_its_label_amount_and_rate_on_standard_error(capsys):
    with track("[bold]Copying", 5_000_000, True) as advance:
        advance(3_000_000)
    out, err = capsys.readouterr()
    assert out == ""
    assert "[bold]Copying" in err and "3.0 MB of 3.0 MB" in err and "/s" in err


def test_other_units_are_counted(capsys):
    with track("Reading", None, True, unit="samples") as advance:
        advance(1234)
    assert "1,234 samples" in capsys.readouterr().err


def test_nothing_is_shown_outside_a_terminal(capsys):
    with track("Copying", 10, None) as advance:
        advance(10)
    assert capsys.readouterr() == ("", "")
