import pytest
from flwr.app import Error, Message, RecordDict
from flwr.clientapp import ClientApp

from fedflower.engines.in_process import InProcessGrid
from strategies.messaging import Exchange


@pytest.mark.parametrize(
    ("answer", "reason"),
    [
        (
            lambda m: Message(Error(0, "keys differ"), reply_to=Message(m.content, reply_to=m)),
            "keys differ",
        ),
        (lambda m: m, "reply_to=message"),
        (lambda m: None, "returned NoneType"),
    ],
)
def test_a_reply_that_does_not_answer_its_message_fails_at_once(answer, reason):
    app = ClientApp()
    app.train()(lambda message, context: answer(message))
    grid = InProcessGrid(app, 1)
    [reply] = Exchange(grid, [Message(RecordDict(), 2, "train")], window=1, timeout=5)
    assert reason in reply.error.reason
