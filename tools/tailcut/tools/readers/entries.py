"""One record of any known shape, as the requests that it stands for."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from tailcut.core.errors import InputError
from tailcut.core.prompt import MAX_OUTPUT_TOKENS, read_prompt
from tailcut.core.tiers import FLEX
from tailcut.core.timeline import Timeline, timeline_of
from tailcut.tools.readers import answers, prompts
from tailcut.tools.readers.answers import Answer
from tailcut.tools.readers.columns import SECONDS_IN, Columns, count, plain_name, unit_of
from tailcut.tools.readers.nested import Record, value_at
from tailcut.tools.readers.prompts import Row
from tailcut.tools.readers.services import Names, names_of

Fields = dict[str, tuple[str, Any]]
_FAILED = re.compile(r"[45]\d\d|-\d+|error|fail(ed|ure)?|timeout|cancell?ed", re.IGNORECASE).fullmatch
_NO_ERROR = re.compile(r"none|null|nan|false|0|ok|success", re.IGNORECASE).fullmatch
_NO = re.compile(r"false|f|no|0", re.IGNORECASE).fullmatch
_FROM_A_CACHE = re.compile(r"true|t|yes|1|(semantic.)?hit", re.IGNORECASE).fullmatch
"""A gateway's cache of whole answers. A count of cached tokens is no such thing."""
OF_FLEX = "of flex work"
FROM_A_CACHE = "that a gateway's cache answered"
_OF_A_LOG = {"time", "clock", "date", "response", "usage", "status"}
_is_dated = re.compile(r"\d{1,4}[-/.]\d\d?[-/.]\d{1,4}[ T]+\d\d?:\d\d").match
is_unix_time = re.compile(r"\d{10}").match


@dataclass(slots=True)
class Entry:
    """One request. Each command takes those that have what it needs."""

    line: int
    time: str = ""
    """Its time, as the file spells it."""
    at_s: float = 0.0
    prompt_tokens: int | None = None
    output_tokens: int | None = None
    is_estimate: bool = False
    has_failed: bool = False
    block_ids: list[int] | None = None
    block_tokens: int | None = None
    prediction: tuple[int, int] | None = None
    """What the router predicted at the time, in a request log."""
    row: Row | None = None
    logged: Timeline | None = None
    models: Names = ()
    is_from_a_cache: bool = False
    session: str = ""
    delay_s: float | None = None
    follows: "Entry | None" = None
    """The turn for whose answer it waits, before its delay."""

    @property
    def left_out_as(self) -> str | None:
        """Why it is left out, or None for a standard request that was answered."""
        if self.logged and self.logged.tier == FLEX:
            return OF_FLEX
        if self.is_from_a_cache:
            return FROM_A_CACHE
        return "that failed or have no output" if self.has_failed or self.output_tokens == 0 else None


def _size(field: tuple[str, Any]) -> int:
    if (tokens := count(field[1], field[0])) > MAX_OUTPUT_TOKENS:
        raise ValueError(f"{field[0]} is over the limit of {MAX_OUTPUT_TOKENS}")
    return tokens


def _text(fields: Fields, role: str) -> str:
    return str(fields[role][1]).strip() if role in fields else ""


def _of_our_log(line: int, record: Record) -> Entry:
    logged = timeline_of(record)
    entry = Entry(line, repr(logged.timestamp), 0, logged.prompt_tokens, logged.output_tokens, logged=logged)
    entry.has_failed = logged.ending not in ("completed", "") or logged.output_tokens is None
    entry.models = (logged.service,) if logged.service else ()
    if logged.predicted_tokens:
        entry.prediction = logged.predicted_tokens, logged.predicted_p90 or logged.predicted_tokens
    return entry


class Entries:
    """Reads the records of one file, and notes in `columns` which it used."""

    def __init__(self, columns: Columns) -> None:
        self._columns = columns
        self._used = columns.used
        self.redacted = 0
        """How many records had a placeholder for their text."""

    def of(self, line: int, record: Record, *, splits: bool) -> Iterator[Entry]:
        """With `splits`, a chat that ends in an answer is read as a transcript. Raises ValueError."""
        if "timings_ms" in record:
            self._used |= {
                "time": "timestamp",
                "prompt_tokens": "prompt_tokens",
                "output_tokens": "output_tokens",
            }
            yield _of_our_log(line, record)
            return
        fields = self._columns.read(record)
        if "requests" in fields and (requests := count(fields["requests"][1], fields["requests"][0])) > 1:
            raise InputError(f"line {line} sums up {requests} requests: export a row for each request")
        request, answer = self._request(record, fields), self._answer(fields)
        entry = Entry(
            line,
            self._time(record, fields, answer),
            0,
            answer.prompt_tokens,
            answer.output_tokens,
            answer.is_estimate,
        )
        entry.has_failed = answer.has_failed or self._says_it_failed(record, fields)
        entry.is_from_a_cache = "from_cache" in fields and bool(_FROM_A_CACHE(_text(fields, "from_cache")))
        entry.models = self._models(record, fields, answer)
        self._take_blocks(entry, fields)
        self._take_session(entry, fields)
        if request and answers.is_redacted(request.get("messages") or request.get("prompt")):
            self.redacted += 1
            request = None
        if request is None:
            yield entry
            return
        source = _text(fields, "source")
        is_conversation = plain_name(fields.get("prompt", ("",))[0]).startswith("conversation")
        messages = request.get("messages") or [{}]
        ends_in_answer = len(messages) > 1 and messages[-1].get("role") == "assistant"
        if answer.output_tokens is None and (is_conversation or (splits and ends_in_answer)):
            self._used.setdefault("output_tokens", "the answers' text")
            asked = list(prompts.exchanges(request)) or [(request, None)]
            for each, tokens in asked:
                yield self._with_row(
                    replace(entry, output_tokens=tokens, is_estimate=True), each, source, False
                )
        else:
            if ends_in_answer and splits and not request.get("continue_final_message"):
                request["messages"] = messages[:-1]
            yield self._with_row(entry, request, source, answer.is_capped)

    @staticmethod
    def _with_row(entry: Entry, request: Record, source: str, is_capped: bool) -> Entry:
        prompt = read_prompt(request, chat="messages" in request)
        tokens = entry.output_tokens and max(1, entry.output_tokens // prompt.choices)
        uncut = not (is_capped or (tokens and tokens == prompt.max_tokens))
        entry.row = Row(entry.line, request, prompt, tokens, entry.prompt_tokens, source, uncut)
        entry.prompt_tokens, entry.output_tokens = entry.prompt_tokens or prompt.tokens, tokens
        return entry

    def _request(self, record: Record, fields: Fields) -> Record | None:
        for role in ("request", "prompt"):
            name, value = fields.get(role, ("", None))
            # A prompt that is JSON text stays text, unless it is a logged call's input.
            inner = answers.unpacked(value) if role == "request" or plain_name(name) == "input" else value
            if isinstance(inner, dict):
                body = answers.unpacked(inner.get("body", inner))
                inside = self._columns.read(body)
                if "output_tokens" in inside:
                    fields.setdefault("output_tokens", inside["output_tokens"])
                if "prompt" in inside:
                    self._used.setdefault("prompt", f"{name}.{inside['prompt'][0]}")
                    return prompts.request_in(body, inside["prompt"][0], is_logged=False)
        if "prompt" not in fields:
            return None
        name, text = fields["prompt"]
        if "prompt" not in self._used and all(
            str(each).isdecimal() for each in (text, fields.get("response", ("", ""))[1])
        ):
            raise InputError(
                f"{name!r} and {fields['response'][0]!r} hold numbers. If those are lengths, give "
                "--column prompt_tokens=NAME --column output_tokens=NAME"
            )
        self._used.setdefault("prompt", name)
        return prompts.request_in(record, name, is_logged=not _OF_A_LOG.isdisjoint(fields))

    def _answer(self, fields: Fields) -> Answer:
        """The answer's length, from a column if there is one, or else from usage, or else as an estimate."""
        answer = answers.answer_in(fields["response"][1]) if "response" in fields else Answer()
        if "usage" in fields:
            answers.take_usage(answer, answers.unpacked(fields["usage"][1]))
        for role in ("prompt_tokens", "output_tokens"):
            if role in fields:
                setattr(answer, role, _size(fields[role]))
                self._used.setdefault(role, fields[role][0])
        if "prompt_tokens" in fields and plain_name(fields["prompt_tokens"][0]) == "inputtokens":
            # Anthropic's, which leaves out what was cached.
            for role in {"cache_read_tokens", "cache_write_tokens"} & fields.keys():
                answer.prompt_tokens = (answer.prompt_tokens or 0) + _size(fields[role])
                self._used.setdefault(role, fields[role][0])
        if "output_tokens" in fields:
            answer.is_estimate = False
        elif answer.output_tokens is not None:
            role = "usage" if "usage" in fields and not answer.is_estimate else "response"
            self._used.setdefault("output_tokens", fields[role][0])
        if "reasoning_tokens" in fields and answer.output_tokens is not None:
            # Usually the output includes it. It cannot, where it is the smaller.
            reasoning = _size(fields["reasoning_tokens"])
            answer.output_tokens += reasoning * (answer.is_estimate or reasoning > answer.output_tokens)
        if max(answer.prompt_tokens or 0, answer.output_tokens or 0) > MAX_OUTPUT_TOKENS:
            raise ValueError(f"its usage is over the limit of {MAX_OUTPUT_TOKENS} tokens")
        answer.is_capped |= answers.is_capped(fields.get("finish_reason", ("", ""))[1])
        return answer

    def _time(self, record: Record, fields: Fields, answer: Answer) -> str:
        """A date goes with a time of day. Beside a date, a plain number called `time` is a latency."""
        name, value = fields.get("time") or fields.get("clock") or ("", "")
        text = str(value).strip()
        if "date" in fields:
            date_name, date = fields["date"][0], str(fields["date"][1]).strip()
            if re.match(r"\d\d?:\d\d", text) and ":" not in date:
                name, text = f"{date_name} with {name}", f"{date} {text}"
            elif "time" not in fields and (":" in date or ":" not in text):
                name, text = date_name, date
        if answer.created and (not text or ("time" not in fields and ":" not in text)):
            name, text = "created", str(answer.created)
        if text and "time" not in self._used:
            is_vague = (
                "time" not in fields and name != "created" and ":" not in text and not is_unix_time(text)
            )
            if is_vague and (dated := next((key for key in record if _is_dated(str(record[key]))), None)):
                raise InputError(
                    f"{name!r} may be a latency, and {dated[:40]!r} has dates: give --column time=NAME"
                )
            self._used["time"] = name
        return text

    def _says_it_failed(self, record: Record, fields: Fields) -> bool:
        if "error" in fields:
            error = answers.unpacked(fields["error"][1])
            if any(error.values()) if isinstance(error, dict) else not _NO_ERROR(str(error).strip()):
                return True
        for name in self._columns.named(record, "status") if "status" in fields else ():
            # A proxy logs a response code of 0 where the client left first. Elsewhere, 0 may mean success.
            status = str(record[name]).strip()
            if _FAILED(status) or (status == "0" and plain_name(name) == "responsecode"):
                return True
        return "success" in fields and bool(_NO(_text(fields, "success")))

    def _models(self, record: Record, fields: Fields, answer: Answer) -> Names:
        """A reply often names a snapshot of the model that was asked for, so it is read last."""
        if "model" in fields:
            return names_of(*(record[name] for name in self._columns.named(record, "model")))
        asked = value_at(fields["request"][1], "model") if "request" in fields else None
        return names_of(asked or answer.model) if asked or answer.model else ()

    def _take_session(self, entry: Entry, fields: Fields) -> None:
        entry.session = _text(fields, "session")
        if "delay" in fields and (entry.session or not entry.time):
            name = fields["delay"][0]
            unit = unit_of(name) or ("ms" if plain_name(name) == "delay" else "s")
            entry.delay_s = float(_text(fields, "delay").replace(",", ".")) * SECONDS_IN[unit]
            if not 0 <= entry.delay_s < 1e9:
                raise ValueError(f"{name} must be a time of zero or more")
            if not entry.time:
                self._used.setdefault("delay", f"{name} in {unit}")

    def _take_blocks(self, entry: Entry, fields: Fields) -> None:
        if "blocks" in fields:
            name, ids = fields["blocks"]
            ids = re.findall(r"-?\d+", ids) if isinstance(ids, str) else ids
            if not isinstance(ids, list):
                raise ValueError(f"{name} must be a list")
            entry.block_ids = [each if type(each) is int else hash(str(each)) for each in ids]
            entry.block_tokens = _size(fields["block_tokens"]) if "block_tokens" in fields else None
            self._used.setdefault("blocks", name)
