"""The end of a single-shot detector in its usual form: one label a box, and classes suppressed together."""

from nnsched.graph.types import Kind
from nnsched.kernels.cpu.native.detection import CANDIDATE_BYTES, Detect, detect
from nnsched.kernels.cpu.places import Places, Rule
from nnsched.kernels.cpu.strided import filling
from nnsched.kernels.lowering.sites import Site
from nnsched.kernels.simd.kernel import Call
from nnsched.ops.families.detection import detection_of


def _accepts(site: Site) -> bool:
    job = detection_of(site.call)
    return site.call.input().kind is Kind.FLOAT32 and job.per_class is None and job.rows_per_box == 1


def _emit(places: Places, site: Site) -> None:
    job, assembler = detection_of(site.call), places.assembler
    scores, deltas, anchors = map(places.view, site.operation.reads)
    outputs = list(map(places.view, site.operation.outputs))
    for view, type_ in zip(outputs, site.call.outputs, strict=True):
        filling(assembler, type_.extents, view, 0).emit(assembler)

    def image(at: int) -> Call:
        record = Detect(
            scores.address + at * scores.strides[0] + 4 * job.first_class,
            scores.strides[1],
            job.classes,
            deltas.address + at * deltas.strides[0],
            deltas.strides[1],
            anchors.address,
            job.anchors,
            assembler.numbers(job.scales, "float32"),
            job.least_score,
            job.most_overlap,
            job.max_detections,
            job.first_label,
            assembler.scratch(job.anchors * CANDIDATE_BYTES),
            *(view.address + at * view.strides[0] for view in outputs),
        )
        return detect(record)

    cycles = job.batch * job.anchors * (100 + job.classes + 10 * job.max_detections)
    assembler.share_items(job.batch, cycles, lambda at: [image(at)])


RULES = {"DETECTION_POSTPROCESSING": Rule(_emit, _accepts)}
