"""Reads any dataset row as a prompt in a run's own prompt format, whether or not the row has an answer."""

from dataclasses import dataclass, replace

from fsdpqlora.data.chat.assistant_mask import RenderedChat, Segment
from fsdpqlora.data.chat.fallbacks import adapt_chat
from fsdpqlora.data.chat.messages import Chat
from fsdpqlora.data.formats.examples import NO_ANSWER, SkippedRow
from fsdpqlora.data.prompts.parser import AskingEncoder
from fsdpqlora.data.stats import DataStats
from fsdpqlora.evaluation.served_prompts import BLANK_ANSWER, ServedPromptEncoder


@dataclass(frozen=True)
class EvalPromptEncoder(ServedPromptEncoder, AskingEncoder):
    def written(self, chat: Chat, stats: DataStats) -> RenderedChat | SkippedRow:
        """Renders a chat. An unanswered last turn uses the template's default mode, which is the trained mode."""
        if not chat.messages or chat.messages[-1]["content"] != NO_ANSWER:
            return super().written(chat, stats)
        chat = replace(chat, messages=chat.messages[:-1])
        earlier = super().written(chat, stats) if chat.trained else None
        asking = [Segment(self.writer.prompt(adapt_chat(self.template, chat, stats.note)), False), BLANK_ANSWER]
        documents = earlier.documents if isinstance(earlier, RenderedChat) else []
        return RenderedChat(self.template.format, [*documents, asking], [])
