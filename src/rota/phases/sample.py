"""The actor answers prompts."""

from collections.abc import Collection, Sequence

from rota.data.prompts import Prompt, Response
from rota.data.tokenizers import Tokenizer
from rota.errors import RotaError
from rota.generation.engine import Engine
from rota.generation.sampling import Sampling
from rota.generation.scheduler import Request
from rota.model.decoder import Decoder
from rota.phases.context import Context
from rota.ppo.records import Sample
from rota.ppo.streams import Purpose, stream


class Sampler:
    def __init__(self, tokenizer: Tokenizer, stop_ids: Collection[int], context: Context) -> None:
        self._tokenizer, self._stop_ids, self._context = tokenizer, stop_ids, context

    def roll_out(
        self, actor: Decoder, prompts: Sequence[Prompt], sampling: Sampling, *, copies: int, seed: int, round_: int
    ) -> tuple[list[Sample], list[Response]]:
        """`copies` samples of each prompt, side by side."""
        requests = [
            Request(prompt.ids, prompt.room, stream(seed, Purpose.SAMPLE, round_, prompt.index, copy))
            for prompt in prompts
            for copy in range(copies)
        ]
        return self._generate("sample", actor, [p for p in prompts for _ in range(copies)], requests, sampling)

    def answer_greedily(self, actor: Decoder, prompts: Sequence[Prompt]) -> tuple[list[Sample], list[Response]]:
        return self._generate("evaluate", actor, prompts, [Request(p.ids, p.room) for p in prompts], Sampling())

    def _generate(
        self, phase: str, actor: Decoder, prompts: Sequence[Prompt], requests: Sequence[Request], sampling: Sampling
    ) -> tuple[list[Sample], list[Response]]:
        context = self._context
        engine = Engine(actor, sampling, self._stop_ids, context.max_rows, context.max_micro_tokens)

        def generate_share(share: Sequence[Request]) -> list[Sample]:
            with context.progress(phase, share) as bar:
                return engine.generate(share, bar.update)

        samples = context.mesh.map(generate_share, requests)
        return samples, [self._response(*pair) for pair in zip(prompts, samples, strict=True)]

    def _response(self, prompt: Prompt, sample: Sample) -> Response:
        if not sample.sampler_logprobs.isfinite().all():
            raise RotaError(
                f"{prompt.record.where}: the actor's logits are not finite. Check its weights, "
                "lower --lr, or use a wider --dtype than fp16."
            )
        text = self._tokenizer.decode(sample.response_ids[:-1] if sample.finished else sample.response_ids)
        return Response(prompt, sample.response_ids, text, sample.finished)
