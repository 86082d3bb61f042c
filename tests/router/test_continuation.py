"""An answer is continued only where that is safe, and is then right in its text and its counts."""

import json

import pytest
from aiohttp import web
from scripted import DONE, answers, event, streams
from stack import SHORT, chat, chunks_of, text_of

BEGUN = [event("The sky", tokens=2), event(" is", tokens=3)]
REST = streams(event(" blue.", "stop", 2), DONE)


async def broken(stack, rest=REST, *, begun=BEGUN, own=None, router=None, **fields):
    """The chunks of an answer whose first worker dies, and what the second was asked."""
    first, second = await stack.scripted(streams(*begun, then_die=True)), await stack.scripted(rest)
    second.own_script = own or second.own_script
    made = await stack.router({"short": first, "long": second}, router=router or {})
    _, body = await made.post(chat(SHORT, stream=True, **fields))
    assert (DONE in body) != ("error" in chunks_of(body)[-1])
    return chunks_of(body), second.bodies


@pytest.mark.parametrize(
    "fields", [{"regex": ".*"}, {"ebnf": "a"}, {"logprobs": 0}, {"never_heard_of": True}]
)
async def test_a_field_that_is_not_known_to_be_safe_rules_it_out(stack, fields):
    chunks, asked = await broken(stack, **fields)
    assert (text_of(chunks), "error" in chunks[-1], asked) == ("The sky is", True, [])


async def test_defaults_that_a_client_spells_out_do_not(stack):
    chunks, _ = await broken(stack, logprobs=False, tools=[], regex=None, temperature=0.2, n=1)
    assert text_of(chunks) == "The sky is blue."


async def test_it_can_be_turned_off(stack):
    chunks, asked = await broken(stack, router={"continueAnswers": False})
    assert ("error" in chunks[-1], asked) == (True, [])


@pytest.mark.parametrize("closes", [False, True])
async def test_a_template_that_closes_the_message_anyway_is_found_out_from_usage_alone(stack, closes):
    async def counts(request):
        asked = await request.json()
        is_open = asked.get("continue_final_message") and not closes
        return web.json_response(
            {"usage": {"prompt_tokens": 9 if len(asked["messages"]) == 1 else 11 - bool(is_open)}}
        )

    chunks, _ = await broken(stack, own=counts)
    assert (text_of(chunks), "error" in chunks[-1]) == ("The sky is" + " blue." * (not closes), closes)


async def test_a_model_that_starts_over_is_caught_before_the_client_sees_it(stack):
    chunks, _ = await broken(
        stack, streams(*map(event, ["The", " sky", " is", " blue."]), event(finish="stop"), DONE)
    )
    assert (text_of(chunks), "started the answer over" in chunks[-1]["error"]["message"]) == (
        "The sky is",
        True,
    )


@pytest.mark.parametrize(
    ("begun", "rest"), [("The sky is", " The end."), ("ha ha ha", " ha ha ha"), ("1", "1")]
)
async def test_words_that_only_look_like_a_start_over_get_through(stack, begun, rest):
    chunks, _ = await broken(
        stack, streams(*map(event, rest), event(finish="stop"), DONE), begun=[event(begun)]
    )
    assert text_of(chunks) == begun + rest


async def test_an_open_thought_is_not_continued_since_templates_rewrite_it(stack):
    assert (await broken(stack, begun=[event("<think>Well")]))[1] == []


async def test_a_stop_string_across_the_break_ends_the_answer(stack):
    rest = streams(event(" bl"), event("ue, and so on"), event(finish="length"), DONE)
    chunks, _ = await broken(stack, rest, stop=["is blue"])
    assert (text_of(chunks), chunks[-1]["choices"][0]["finish_reason"]) == ("The sky is", "stop")


@pytest.mark.parametrize("cap", [5, 9])
async def test_text_held_back_for_a_stop_string_is_said_and_counted_once(stack, cap):
    async def rest(request):
        usage = {"prompt_tokens": 8, "completion_tokens": 2, "prompt_tokens_details": {"cached_tokens": 7}}
        if not (await request.json()).get("stream"):
            return web.json_response({"usage": usage})
        last = b"data: %b\n\n" % json.dumps({"choices": [], "usage": usage}).encode()
        return await streams(event(" blue.", "stop"), last, DONE)(request)

    held = [*BEGUN, event("", tokens=5)]
    fields = {"stop": "THE END", "max_tokens": cap, "stream_options": {"include_usage": True}}
    chunks, asked = await broken(stack, rest, begun=held, **fields)
    assert (text_of(chunks), asked[-1]["max_tokens"]) == ("The sky is blue.", cap - 3)
    usage = chunks[-1]["usage"]
    assert (usage["prompt_tokens"], usage["completion_tokens"]) == (5, 5)
    assert usage["prompt_tokens_details"]["cached_tokens"] == 5


async def test_a_worker_that_will_not_say_whether_it_continues_is_not_trusted_to(stack):
    chunks, asked = await broken(stack, own=answers({"error": "busy"}, 429))
    assert ("error" in chunks[-1], asked) == (True, [])
