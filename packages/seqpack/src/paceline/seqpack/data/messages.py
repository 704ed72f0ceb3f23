"""OpenAI's and ShareGPT's messages, in the one form that chat templates take."""

import json
from typing import Any

from paceline.seqpack.errors import InputError

Message = dict[str, Any]
REASONING = ("reasoning_content", "reasoning", "thinking")  # Templates differ on the name.
_ROLES = {
    "system": "system",
    "developer": "developer",
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "model", "function_call"], "assistant"),
    **dict.fromkeys(["tool", "observation", "function", "function_response", "ipython"], "tool"),
}


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or value == [] or value != value  # pandas writes NaN for nothing.


def has_roles(value: Any) -> bool:
    """Whether it is a list of messages."""
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and ("role" in first or "from" in first)


def structured(value: Any, what: str, origin: str) -> Any:
    """A list or an object, also where a table's cell holds it as JSON text."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{origin}: {what} must be JSON, but is {value[:60]!r}.") from error


def as_list(value: Any, what: str, origin: str) -> list[Any]:
    if not isinstance(items := [] if is_blank(value) else structured(value, what, origin), list):
        raise InputError(f"{origin}: {what} must be a list, but is {repr(items)[:60]}.")
    return items


def text_of(content: Any, origin: str) -> str:
    """A string, a number, or OpenAI's list of text parts, which vLLM joins with newlines."""
    if isinstance(content, str):
        return content
    if is_blank(content):
        return ""
    if isinstance(content, int | float):
        return json.dumps(content)
    if isinstance(content, list) and all(isinstance(p, dict) and "text" in p for p in content):
        return "\n".join(text_of(part["text"], origin) for part in content)
    raise InputError(f"{origin}: expected text, but found {repr(content)[:80]}.")


def tools_of(value: Any, origin: str) -> list[Any] | None:
    tools = [structured(tool, "a tool", origin) for tool in as_list(value, "tools", origin)]
    if not all(isinstance(tool, dict) for tool in tools):
        raise InputError(f"{origin}: each tool must be a JSON schema.")
    return [t if "function" in t else {"type": "function", "function": t} for t in tools] or None


def messages_of(value: Any, origin: str) -> list[Message]:
    messages = [_message(item, origin) for item in as_list(value, "the messages", origin)]
    # Some templates pair results with calls by id, and Mistral's want nine characters.
    waiting: list[Message] = []
    for number, message in enumerate(messages):
        if calls := message.get("tool_calls"):
            waiting = [call for call in calls if "id" not in call]
            for place, call in enumerate(waiting):
                call["id"] = f"c{number:05}{place:03}"
        elif message["role"] == "tool" and waiting:
            message.setdefault("tool_call_id", waiting.pop(0)["id"])
    return messages


def _message(item: Any, origin: str) -> Message:
    item = structured(item, "a message, with a role and content,", origin)
    given = item.items() if isinstance(item, dict) else ()
    message = {key.strip().lower(): value for key, value in given if value is not None}
    role = str(message.pop("role", message.pop("from", ""))).strip().lower()
    known = {"content", "value", "tool_calls", "function_call", *REASONING}
    if not role or (message and not known & {key.strip().lower() for key in item}):
        raise InputError(f"{origin}: each message must be an object with a role and content.")
    if role not in _ROLES:
        raise InputError(f"{origin} has the role {role!r}. Use system, user, assistant or tool.")
    if _ROLES[role] == "user" and not message.keys() & {"content", "value"}:
        raise InputError(f"{origin}: a message from the user has no content.")
    if False in (message.get("train"), message.get("loss")):
        message["weight"] = 0
    content = message.pop("content", message.pop("value", ""))
    calls = message.pop("tool_calls", message.pop("function_call", None))
    if role == "function_call":
        content, calls = "", content
    if not is_blank(calls) and (calls := structured(calls, "a tool call", origin)):
        listed = calls if isinstance(calls, list) else [calls]
        message["tool_calls"] = [_call(call, origin) for call in listed]

    thoughts = [message.pop(key) for key in REASONING if key in message][:1]
    if isinstance(content, list):
        parts = [p for p in content if isinstance(p, dict) and p.get("type") in REASONING]
        thoughts += [part.get("thinking") or part.get("text") for part in parts]
        content = [part for part in content if part not in parts]
    if reasoning := "\n".join(filter(None, (text_of(thought, origin) for thought in thoughts))):
        message |= dict.fromkeys(REASONING, reasoning)
    if _ROLES[role] == "tool" and isinstance(content, dict):
        content = json.dumps(content, ensure_ascii=False, default=str)
    return {"role": _ROLES[role], "content": text_of(content, origin)} | message


def _call(call: Any, origin: str) -> Message:
    """The arguments become an object, as they do in vLLM."""
    call = structured(call, "a tool call", origin)
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise InputError(f"{origin}: each tool call needs a name.")
    arguments = structured(function.get("arguments") or {}, "a tool call's arguments", origin)
    named = {"id": call["id"]} if call.get("id") else {}
    function = {"name": function["name"], "arguments": arguments}
    return {"type": "function", "function": function} | named
