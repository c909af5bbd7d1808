"""The private names of Dynamo from which `compile` spans come."""

from torch._dynamo import callback, convert_frame

from otel_gpu._compat import compiles
from otel_gpu._util.patching import Patches


def test_dynamo_has_the_names():
    code = convert_frame._compile.__code__
    assert {"code", "recompile_reason"} <= {*code.co_varnames, *code.co_cellvars}
    assert callable(callback.CompilationCallbackHandler.install_callbacks)
    if triggers := getattr(callback, "CallbackTrigger", None):
        assert compiles._LATER_PHASES.keys() <= triggers.__members__.keys()


def test_without_the_handler_there_is_one_warning(monkeypatch, caplog):
    monkeypatch.delattr(callback.CompilationCallbackHandler, "install_callbacks")
    compiles.watch(Patches(), None)
    assert ["compiles get no spans" in message for message in caplog.messages] == [True]


def test_without_the_variables_a_compile_has_no_details_and_there_is_one_warning(caplog):
    names = {"__name__": convert_frame.__name__, "describe": compiles._describe}
    exec("def _compile(): return describe()", names)
    assert names["_compile"]() == names["_compile"]() == compiles.Compile()
    assert ["name no function" in message for message in caplog.messages] == [True]
