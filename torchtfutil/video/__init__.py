"""video_prediction's utilities: sequences, TensorBoard summaries and gradients of towers."""

from torchtfutil.checkpoints.saver import get_checkpoint_restore_saver
from torchtfutil.video.loss_graphs import print_loss_info, replace_read_ops
from torchtfutil.video.pixels import (
    flow_to_rgb,
    pixel_distribution,
    tensor_to_clip,
    tensor_to_image_batch,
)
from torchtfutil.video.recurrence import static_rnn, unroll_rnn
from torchtfutil.video.sequences import (
    dimension,
    maybe_pad_or_slice,
    transpose_batch_time,
    with_flat_batch,
)
from torchtfutil.video.summary_values import convert_tensor_to_gif_summary, plot_buf
from torchtfutil.video.tower_gradients import (
    allreduce_grads,
    apply_gradients,
    compute_averaged_gradients,
    merge_grad_list,
    split_grad_list,
)
from torchtfutil.video.tower_results import local_device_setter, reduce_tensors
from torchtfutil.video.video_summaries import (
    EVAL_SUMMARIES,
    IMAGE_SUMMARIES,
    add_gif_summaries,
    add_image_summaries,
    add_plot_and_scalar_summaries,
    add_plot_image_summaries,
    add_plot_summaries,
    add_scalar_summaries,
    add_summaries,
    plot_summary,
    tensor_summary,
)

__all__ = [
    "EVAL_SUMMARIES",
    "IMAGE_SUMMARIES",
    "add_gif_summaries",
    "add_image_summaries",
    "add_plot_and_scalar_summaries",
    "add_plot_image_summaries",
    "add_plot_summaries",
    "add_scalar_summaries",
    "add_summaries",
    "allreduce_grads",
    "apply_gradients",
    "compute_averaged_gradients",
    "convert_tensor_to_gif_summary",
    "dimension",
    "flow_to_rgb",
    "get_checkpoint_restore_saver",
    "local_device_setter",
    "maybe_pad_or_slice",
    "merge_grad_list",
    "pixel_distribution",
    "plot_buf",
    "plot_summary",
    "print_loss_info",
    "reduce_tensors",
    "replace_read_ops",
    "split_grad_list",
    "static_rnn",
    "tensor_summary",
    "tensor_to_clip",
    "tensor_to_image_batch",
    "transpose_batch_time",
    "unroll_rnn",
    "with_flat_batch",
]
