from types import SimpleNamespace

import msgspec
import pytest

from harness.endpoints import liveness
from harness.errors import NoResponse
from tests.support.trials import record


@pytest.mark.parametrize(
    ("meanwhile", "is_dead"), [([], True), (["reset"], True), ([None, "reset"], False), (["http_503"], False)]
)
def test_any_answer_during_a_slow_check_counts_as_alive(tmp_path, monkeypatch, meanwhile, is_dead):
    clock, path = SimpleNamespace(now_s=1), tmp_path / "records"
    monkeypatch.setattr(liveness, "monotonic", lambda: clock.now_s)

    def write(errors):
        with path.open("ab") as file:
            file.write(msgspec.json.Encoder().encode_lines([record(0, 0, 1, error=error) for error in errors]))

    def request(*_, **__):
        clock.now_s += 11
        write(meanwhile)
        raise NoResponse

    write([None, "reset"])
    assert liveness.Liveness(SimpleNamespace(request=request), "", path).is_dead() == is_dead
