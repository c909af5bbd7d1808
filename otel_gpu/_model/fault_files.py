"""A fault file has a line of JSON that says whose it is, then nothing, `faulthandler`'s text, or a status byte."""

SUFFIX = ".fault"
BEFORE_STATUS = "exit status "
