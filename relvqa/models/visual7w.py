"""The attention LSTM of Visual7W: Grounded Question Answering in Images (Zhu et al., CVPR 2016)."""

import torch
from torch import Tensor, nn

from relvqa.data.batching.batch import Batch, Choices
from relvqa.models.base import NO_CHOICE, Output, Sizes, VQAModel
from relvqa.models.recipe import Recipe
from relvqa.nn import AttentionLSTM, Dropout, Linear, Segments, WordEmbedding
from relvqa.nn.axes import Axes, Axis, declare_output_axis
from relvqa.nn.text.attention_lstm import AttentionMemory
from relvqa.utils.boxes import box_iou
from relvqa.utils.packing import Sequences, promote_to_float32

_IOU_EXPONENT = 8  # a choice box takes the features of the regions that overlap it, weighted by this power of IoU
_ATTENTION_GAIN = 4


class Visual7W(VQAModel):
    """An `AttentionLSTM` reads the image's mean feature, then the question, and ends in h. The task selects the head.

        open-ended  z = W h
        telling     the LSTM continues through each choice, whose score is the log-likelihood of its words and the end
        pointing    the score of a choice box is (W its features) . h

    Args:
        channels: The LSTM's width.
        hidden: The attention's width.
        attention: False reads every token with the mean of the regions.
        end_token: Read a learned token after the question, as the authors do. Attention precedes each token, so
            without it the question's last word guides no attention.
        dropout: On the LSTM's inputs and before the head.
    """

    recipe = Recipe(optimizer="adamw", lr=4e-4, betas=(0.8, 0.999), clip=0.1, clip_by="value", batch_size=64, loss="ce")
    small = {"channels": 128, "hidden": 64, "word_channels": 64, "dropout": 0.1}
    unused_when = {("attention", False): ("hidden",)}
    tasks = "open", "choice", "pointing"
    choice_loss = "likelihood"
    made_for_grids = True

    def __init__(
        self,
        sizes: Sizes,
        *,
        channels: int = 512,
        hidden: int = 512,
        attention: bool = True,
        end_token: bool = True,
        word_channels: int = 512,
        dropout: float = 0.5,
    ) -> None:
        super().__init__()
        self.task = sizes.task
        self.needs_boxes = sizes.task == "pointing"
        self.embeds_lone_words = sizes.task == "choice"
        self.question_channels = word_channels
        self.joint_channels = channels
        self.embedding = WordEmbedding(sizes.words, word_channels)
        self.end_token = nn.Parameter(torch.randn(word_channels)) if end_token else None
        self.dropout = Dropout(dropout)
        self.image = Linear(sizes.region_channels, word_channels)
        self.lstm = AttentionLSTM(word_channels, sizes.region_channels, channels, hidden, attention)
        if attention:
            # From torch's small weights the tanh is nearly linear, and the softmax then cancels the question's term.
            with torch.no_grad():
                self.lstm.query.weight.mul_(_ATTENTION_GAIN)
                self.lstm.score.weight.mul_(_ATTENTION_GAIN)
        if sizes.task == "pointing":
            self.head = Linear(sizes.region_channels, channels, bias=False)
        elif sizes.task == "choice":
            self.head = Linear(channels, sizes.words + 1)  # the last output is the end of the answer
        else:
            self.head = Linear(channels, sizes.answers)

    def get_classifier(self) -> nn.Module:
        return self.head

    def named_axes(self) -> Axes:
        return declare_output_axis("head", Axis("words" if self.task == "choice" else "answers"))

    def encode_question(self, batch: Batch) -> tuple[Tensor, Tensor, AttentionMemory]:
        """Each question's last [h; c], the attention map at each word, and the attention memory."""
        x = batch.x
        regions = batch.regions
        memory = self.lstm.build_memory(x, regions)
        one_token = Sequences.from_device_segments(Segments.from_uniform_count(regions.size, 1, x.device))
        state, _ = self.lstm(self.dropout(self.image(regions.mean(x))), one_token, memory)
        embedded = self.dropout(self.embedding(batch.tokens, batch.sequences))
        states, maps = self.lstm(embedded, batch.sequences, memory, state)
        state = batch.words.last(states)
        if self.end_token is not None:
            state, _ = self.lstm(self.end_token.repeat(regions.size, 1), one_token, memory, state)
        return state, maps, memory

    def _predict_next_word(self, states: Tensor) -> Tensor:
        """Log-probabilities [rows, words + 1], from rows of [h; c]."""
        return promote_to_float32(self.head(self.dropout(states[:, : self.joint_channels]))).log_softmax(1)

    def _score_texts(self, choices: Choices, question_state: Tensor, memory: AttentionMemory) -> Tensor:
        words = choices.sequences.segments
        embedded = self.dropout(self.embedding.alone(choices.tokens))  # in context, a word would leak the next
        initial_state = choices.segments.spread(question_state)
        states, _ = self.lstm(embedded, choices.sequences, memory.select_rows(choices.segments.batch), initial_state)
        log_probabilities = self._predict_next_word(states)
        first_words = choices.tokens[words.counts.cumsum(0) - words.counts]
        next_words = words.shift_rows(choices.tokens.unsqueeze(1) + 1, 1) - 1  # -1, the end, follows the last word
        suffix_scores = words.sum(log_probabilities.gather(1, next_words % log_probabilities.shape[1])).squeeze(1)
        return self._predict_next_word(question_state)[choices.segments.batch, first_words] + suffix_scores

    def _score_boxes(self, batch: Batch, choices: Choices, state: Tensor) -> Tensor:
        assert batch.box is not None and choices.box is not None
        regions = batch.regions
        overlap = box_iou(batch.box.unsqueeze(1), regions.spread(choices.segments.to_dense(choices.box)))
        weight = regions.softmax(_IOU_EXPONENT * (overlap + 1e-3).log())
        scores = (batch.per_node(self.head(batch.features)) * regions.spread(state)).sum(1, keepdim=True)
        return choices.segments.from_dense(regions.sum(weight * scores))

    def forward(self, batch: Batch) -> Output:
        question_state, maps, memory = self.encode_question(batch)
        state = question_state[:, : self.joint_channels]
        if self.task == "open":
            logits = self.head(self.dropout(state))
        else:
            choices = batch.choices
            assert choices is not None
            if self.task == "choice":
                scores = self._score_texts(choices, question_state, memory)
            else:
                scores = self._score_boxes(batch, choices, state)
            logits = choices.segments.to_dense(scores, NO_CHOICE)
        # No state here is of the question alone, which the debiasing losses need.
        question = batch.words.mean(self.embedding(batch.tokens, batch.sequences))
        return Output(logits, question, state, batch.regions.from_dense(batch.words.mean(maps)).unsqueeze(1))
