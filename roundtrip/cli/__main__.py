from roundtrip.cli import app

app(prog_name="roundtrip")
