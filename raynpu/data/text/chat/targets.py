"""Turns a conversation into the sequences that are trained on, and finds the assistant's turns in their tokens.

Each function raises ValueError with the rest of a sentence, before which the caller puts the file and the line.
"""

import re
from dataclasses import dataclass, replace

import numpy as np

from raynpu.data.text.chat.calls import QUESTION
from raynpu.data.text.chat.formats import Conversation
from raynpu.data.text.chat.marks import MARK, MarkedConversation
from raynpu.data.text.chat.messages import REASONING, is_target
from raynpu.data.text.chat.template import ChatTemplate, with_message
from raynpu.data.text.tokenizing.chunks import chunks_of, shared_length

# For all the sequences of one conversation, each of which repeats its history.
_MOST_CHARACTERS = 1 << 26
# The variables with which templates open the assistant's turn for reasoning.
_THINKING_ON = {"thinking": True, "enable_thinking": True}


@dataclass(frozen=True)
class _Rendered:
    text: str
    # Where each trained turn starts and ends.
    spans: list[tuple[int, int]]


def encode_conversation(template: ChatTemplate, conversation: Conversation) -> list[tuple[np.ndarray, np.ndarray]]:
    """Returns the tokens of each sequence, and which of them are targets.

    A conversation is one sequence, unless the template drops a part of its turns, such as their reasoning. Then each
    turn is trained as the model generates it: whole, and after the history that the template gives it.
    """
    conversation = template.adapted(conversation)
    turns = [index for index, message in enumerate(conversation.messages) if is_target(message)]
    text = template.render(conversation)
    marked = MarkedConversation(conversation)
    has_calls = any(message.get("tool_calls") for message in conversation.messages)
    if marked.missing_from(template.render(marked.conversation)) or (has_calls and template.writes_calls_by_history):
        sequences = _turn_by_turn(template, conversation, marked, turns)
    else:
        spans = [(0, 0)]
        for turn in turns:
            spans.append(_span(template, conversation, turn, text, earliest=spans[-1][1]))
        sequences = [_Rendered(text, spans[1:])]
    template.check_is_understood(conversation, text)
    return [_encoded(template, sequence) for sequence in sequences]


def _turn_by_turn(
    template: ChatTemplate, conversation: Conversation, marked: MarkedConversation, turns: list[int]
) -> list[_Rendered]:
    """Renders the conversation up to each trained turn. A sequence is merged into the next if that begins with it."""
    sequences: list[_Rendered] = []
    characters = 0
    # Before the tools, whose index is -1.
    earlier_turn = -2
    for turn in turns:
        so_far = replace(conversation, messages=conversation.messages[: turn + 1])
        lost = marked.missing_from(template.render(marked.conversation, turn + 1))
        own = [part for part in lost if part.index == turn]
        is_cut = bool(own) and all(part.field == "content" and part.is_reasoning for part in own)
        template.refuse_lost([part for part in lost if earlier_turn < part.index < turn and not part.is_reasoning])
        template.refuse_lost([] if is_cut else own)
        if is_cut:
            sequence = _with_whole_answer(template, so_far)
        elif so_far.messages[-1].get("tool_calls") and template.writes_calls_by_history:
            sequence = _with_calls_as_first(template, so_far)
        else:
            sequence = _with_last_turn(template, so_far)
        if sequences and sequence.text.startswith(sequences[-1].text[: sequences[-1].spans[-1][1]]):
            characters -= len(sequences[-1].text)
            sequence = _Rendered(sequence.text, sequences.pop().spans + sequence.spans)
        sequences.append(sequence)
        characters += len(sequence.text)
        if characters > _MOST_CHARACTERS:
            raise ValueError(
                f"takes more than {_MOST_CHARACTERS:,} characters to train each turn with its own reasoning, the "
                "limit for one conversation."
            )
        earlier_turn = turn
    return sequences


def _with_last_turn(template: ChatTemplate, conversation: Conversation) -> _Rendered:
    """Renders a conversation for training its last turn."""
    turn = len(conversation.messages) - 1
    text = template.render(conversation)
    start, end = _span(template, conversation, turn, text, earliest=0)
    prompt = template.render(conversation, turn, prompts=True) if turn else ""
    opening = template.generation_prompt
    if opening and prompt.endswith(opening) and text[:start].endswith(opening):
        # gpt-oss's template drops the reasoning of a tool call once an answer follows, which the prompt still has.
        return _Rendered(prompt + text[start:], [(len(prompt), len(prompt) + end - start)])
    return _Rendered(text, [(start, end)])


def _with_calls_as_first(template: ChatTemplate, conversation: Conversation) -> _Rendered:
    """Puts the last turn's calls after their prompt, written as the template writes a conversation's first calls."""
    turn = len(conversation.messages) - 1
    alone = _with_last_turn(template, Conversation([QUESTION, conversation.messages[turn]], None, conversation.options))
    ((start, end),) = alone.spans
    calls = alone.text[start:end]
    if sum(map(calls.count, template.answer_endings)) > 1:
        raise ValueError(
            f"has tool calls in message {turn + 1}, between which the chat template ends the turn. Set "
            "data.chat_template to a template that takes as many calls."
        )
    prompt = template.render(conversation, turn, prompts=True)
    if prompt.endswith(template.generation_prompt):
        # The prompt may open a block of reasoning, which the calls lack.
        asked = template.render(Conversation([QUESTION], None, conversation.options))
        prompt = prompt.removesuffix(template.generation_prompt) + alone.text[len(asked) : start]
    return _Rendered(prompt + calls, [(len(prompt), len(prompt + calls))])


def _with_whole_answer(template: ChatTemplate, conversation: Conversation) -> _Rendered:
    """Puts the last answer after the generation prompt, for a template that would cut its reasoning."""
    turn = len(conversation.messages) - 1
    message = conversation.messages[turn]
    prompt = template.render(conversation, turn, prompts=True)
    if prompt.rstrip().endswith("</think>"):
        # The model reasons only when it is asked to.
        conversation = replace(conversation, options=_THINKING_ON | conversation.options)
        prompt = template.render(conversation, turn, prompts=True)
    _, found, ending = template.render(with_message(conversation, turn, message | {"content": MARK})).rpartition(MARK)
    if not found or prompt.rstrip().endswith("</think>"):
        raise ValueError(f"has reasoning in message {turn + 1}, for which the chat template leaves no place.")
    answer = message["content"]
    if opening := re.search(r"<think>(\s*)\Z", prompt):
        answer = re.sub(rf"\A\s*<think>(?:{opening[1]})?", "", answer)
    text = prompt + answer + ending
    end = _after_last_ending(template, turn, text, len(prompt + answer), len(text), is_exact=True)
    return _Rendered(text, [(len(prompt), end)])


def _span(template: ChatTemplate, conversation: Conversation, turn: int, text: str, earliest: int) -> tuple[int, int]:
    """Returns where that turn starts and ends in `text`, the conversation's rendering."""
    start = _turn_start(template, conversation, turn, text, earliest)
    through = text if turn + 1 == len(conversation.messages) else template.render(conversation, turn + 1)
    is_exact = text.startswith(through)
    limit = len(through) if is_exact else _place_of(template, conversation, turn + 1, text)
    last_part = start
    if is_exact and (calls := conversation.messages[turn].get("tool_calls")):
        # An ending before the last call closes only the turn's reasoning.
        renamed = template.render(_renamed(conversation, turn, len(calls) - 1), turn + 1)
        last_part = max(shared_length(text, renamed), start)
    return start, _after_last_ending(template, turn, text, last_part, limit, is_exact)


def _turn_start(template: ChatTemplate, conversation: Conversation, turn: int, text: str, earliest: int) -> int:
    prompt = template.render(conversation, turn, prompts=True) if turn else None
    if prompt is not None and template.generation_prompt and text.startswith(prompt):
        return len(prompt)
    # The template rewrites earlier turns, or its prompt opens a block that they lack.
    inside = _place_of(template, conversation, turn, text)
    if prompt is not None and text.startswith(prompt) and len(prompt) <= inside:
        return len(prompt)
    for length in range(len(template.generation_prompt), 0, -1):
        if (found := text.rfind(template.generation_prompt[:length], earliest, inside)) >= 0:
            return found + length
    return inside


def _after_last_ending(template: ChatTemplate, turn: int, text: str, start: int, limit: int, is_exact: bool) -> int:
    """Returns where the turn ends. `is_exact` says that nothing of the next message comes before `limit`."""
    # A tool call may end with a token of its own, such as Llama 3's <|eom_id|>.
    for endings in (template.turn_endings, template.special_tokens if is_exact else []):
        ends = [found + len(ending) for ending in endings if (found := text.rfind(ending, start, limit)) >= 0]
        if ends:
            return max(ends)
    raise ValueError(f"has a turn, message {turn + 1}, after which the chat template puts no end-of-turn token.")


def _place_of(template: ChatTemplate, conversation: Conversation, index: int, text: str) -> int:
    """Returns where in `text` that message's own words begin."""
    if conversation.messages[index].get("tool_calls"):
        conversation = _renamed(conversation, index, 0)
    message = conversation.messages[index]
    message = message | {"content": MARK + message["content"]}
    message |= {name: MARK + message[name] for name in REASONING if message.get(name)}
    marked = template.render(with_message(conversation, index, message))
    if marked == text and "</think>" in message["content"]:
        # The template drops what precedes the reasoning.
        message["content"] = message["content"].replace("</think>", f"</think>{MARK}")
        marked = template.render(with_message(conversation, index, message))
    if marked == text:
        raise ValueError(f"has a {message['role']} message, number {index + 1}, that the chat template leaves out.")
    return shared_length(text, marked)


def _renamed(conversation: Conversation, index: int, call: int) -> Conversation:
    """Returns the conversation with a mark for the name of that call in that message."""
    calls = list(conversation.messages[index]["tool_calls"])
    calls[call] = calls[call] | {"function": calls[call]["function"] | {"name": MARK}}
    return with_message(conversation, index, conversation.messages[index] | {"tool_calls": calls})


def _encoded(template: ChatTemplate, sequence: _Rendered) -> tuple[np.ndarray, np.ndarray]:
    tokens, starts, ends = _tokens_with_offsets(template, sequence.text).T
    targets = np.zeros(len(tokens), bool)
    for start, end in sequence.spans:
        # A token may join the prompt's last space to the first word.
        first_word = end - len(sequence.text[start:end].lstrip())
        targets |= ((starts >= start) | (ends > first_word)) & (starts < end)
    targets[0] = False
    return tokens, targets


def _tokens_with_offsets(template: ChatTemplate, text: str) -> np.ndarray:
    """Returns each token's id, start and end. A long text is encoded in chunks, which bounds the memory."""
    parts = []
    position = 0
    for chunk in chunks_of(text, template.tokenizer):
        encoding = template.exact_backend.encode(chunk.context + chunk.text, add_special_tokens=False)
        offsets = np.array(encoding.offsets) + position - len(chunk.context)
        of_context = len(template.tokenizer.encode([chunk.context])[0]) if chunk.context else 0
        parts.append(np.column_stack([encoding.ids, offsets])[of_context:])
        position += len(chunk.text)
    return np.concatenate(parts)
