from deepspeed_operator.cli.main import app

app(prog_name="dsjob")
