"""The starting policy's opinion of the samples."""

from collections.abc import Sequence

from torch import Tensor

from rota.model.decoder import Decoder
from rota.phases.context import Context
from rota.phases.passes import read_responses, response_logprobs
from rota.ppo.records import Sample


def reference_logprobs(
    reference: Decoder, samples: Sequence[Sample], temperature: float, context: Context
) -> list[Tensor]:
    """[R] for each sample, at the sampler's temperature, so that an unchanged policy has no KL."""
    return read_responses(
        "reference",
        reference,
        samples,
        lambda hidden, held: response_logprobs(reference, hidden, held, temperature),
        context,
    )
