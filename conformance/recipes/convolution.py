"""Convolution, pooling and their relatives."""

import os

import numpy as np

import cntk as C
from recipes.kit import among, case, cycling, joined, uniform

TWO_IMAGES = ((1, 1),)


@case(batches=TWO_IMAGES)
def convolution_stride_of_the_caffe_importer(kit):
    image, kernels = kit.batch((3, 5, 4)), kit.parameter(2, 3, 3, 3)
    settings = [((-1, 2, 1), [False] * 3), ((-1, 1, 2), [False, True, True]), ((3, -1, 1), [False, True, True])]
    return joined(*(C.convolution(kernels, image, strides, auto_padding=padded) for strides, padded in settings))


@case(
    {
        "1d": {"image": (2, 7), "kernel": (3,)},
        "2d": {"image": (2, 4, 5), "kernel": (3, 2)},
        "3d": {"image": (1, 3, 4, 3), "kernel": (2, 3, 2), "strides": (1, 2, 1)},
        "unpadded": {"image": (2, 5, 6), "kernel": (2, 3), "strides": (2, 2), "padded": (False, False)},
        "padded-on-one-axis": {"image": (1, 4, 5), "kernel": (3, 3), "padded": (True, False)},
        "strided-even-kernel": {"image": (1, 6, 7), "kernel": (4, 2), "strides": (2, 3)},
        "stride-beyond-kernel": {"image": (1, 8, 7), "kernel": (1, 2), "strides": (4, 4)},
        "float64": {"image": (2, 5, 4), "kernel": (3, 2), "strides": (2, 1), "dtype": np.float64},
        "grouped": {"image": (4, 4, 4), "kernel": (3, 3), "groups": 2},
        "free-size": {"image": (1, C.FreeDimension, C.FreeDimension), "kernel": (3, 3), "strides": (2, 2)},
    },
    batches=TWO_IMAGES,
)
def convolution(kit, image, kernel, strides=None, padded=None, dtype=np.float32, groups=1, dilation=None):
    kit.dtype = dtype
    channels, ones = image[0] // groups, (1,) * len(kernel)
    return C.convolution(
        kit.parameter(2, channels, *kernel),
        kit.batch(image),
        strides=(channels,) + (strides or ones),
        auto_padding=[False, *(padded or [True] * len(kernel))],
        dilation=(1,) + (dilation or ones),
        groups=groups,
    )


def with_holes_in_the_kernel(saved):
    """A CPU runs few dilated convolutions. A dilation of 2 is a 5 by 5 kernel with zeros between its 3 by 3 values."""
    spread = C.constant(np.eye(5, dtype=np.float32)[::2])
    kernel = saved.parameters[0]
    for _ in range(2):
        kernel = C.swapaxes(C.times(kernel, spread), -1, -2)
    return C.convolution(kernel, saved.arguments[0], auto_padding=[False, True, True])


@case(batches=TWO_IMAGES, substitute=with_holes_in_the_kernel)
def dilated(kit):
    return convolution(kit, (2, 6, 5), (3, 3), dilation=(2, 2))


@case()
def convolution_of_frames(kit):
    return kit.scramble(C.layers.Convolution((2, 2), 2, activation=C.relu)(kit.sequence((1, 3, 3))))


@case(batches=TWO_IMAGES)
def convolution_without_channels(kit):
    return kit.scramble(C.layers.Convolution((3, 2), 2, pad=True, reduction_rank=0)(kit.batch((4, 4))))


@case(batches=((4, 1, 3), (5,)))
def convolution_over_time(kit):
    layer = C.layers.SequentialConvolution((3, 2), 2, pad=True, strides=(2, 1))
    return kit.scramble(layer(kit.sequence((2, 3))))


@case(
    {
        "1d": {"image": (2, 4), "filter_shape": (3,), "strides": 2},
        "2d": {"image": (2, 2, 3), "filter_shape": (3, 2), "strides": (2, 1)},
        "3d": {"image": (1, 2, 2, 2), "filter_shape": (2, 2, 2), "strides": 2},
        "padded": {"image": (2, 3, 3), "filter_shape": (3, 3), "strides": 2, "pad": True},
        "output-shape": {"image": (1, 3, 3), "filter_shape": (3, 4), "strides": 2, "pad": True, "output_shape": (6, 5)},
    },
    batches=TWO_IMAGES,
)
def transposed(kit, image, **options):
    return kit.scramble(C.layers.ConvolutionTranspose(num_filters=2, **options)(kit.batch(image)))


@case(
    {
        "1d": {"image": (2, 7), "window": (3,), "strides": (2,)},
        "2d": {"image": (2, 4, 5), "window": (2, 3), "strides": (2, 1)},
        "3d": {"image": (1, 3, 4, 4), "window": (2, 2, 3), "strides": (1, 2, 1)},
        "padded": {"image": (1, 5, 6), "window": (3, 4), "strides": (2, 2), "auto_padding": [False, True, True]},
        "rounded-up": {"image": (1, 5, 6), "window": (2, 3), "strides": (2, 2), "ceil_out_dim": True},
        "across-channels": {"image": (4, 2, 2), "window": (2, 1, 2), "strides": (2, 1, 1)},
        "float64": {"image": (1, 4, 5), "window": (3, 3), "strides": (2, 2), "auto_padding": [True], "wide": True},
    },
    batches=TWO_IMAGES,
)
def pooling(kit, image, window, wide=False, **options):
    kit.dtype = np.float64 if wide else np.float32
    x = kit.batch(image, uniform(-2, -1))  # Below zero, so that padding with zeros would win every maximum.
    return joined(
        C.pooling(x, C.MAX_POOLING, window, **options),
        C.pooling(x, C.AVG_POOLING, window, **options),
        C.pooling(x, C.AVG_POOLING, window, include_pad=True, **options),
    )


@case()
def global_pooling(kit):
    x = kit.sequence((2, 2, 3))
    return joined(C.layers.GlobalMaxPooling()(x), C.layers.GlobalAveragePooling()(x))


@case(batches=TWO_IMAGES)
def max_pooling_ties(kit):
    return C.pooling(kit.batch((1, 4, 4), among(0, 1)), C.MAX_POOLING, (2, 2), (1, 2))


# CNTK's gradient of unpooling is wrong, so only values are recorded.
@case({"": {"stride": 2}, "overlapping": {"stride": 1}}, batches=TWO_IMAGES, gradients=False)
def unpooling(kit, stride):
    x, strides = kit.batch((2, 4, 4), among(0, 1, 2)), (stride, stride)
    pooled = C.pooling(x, C.MAX_POOLING, (2, 2), strides)
    return C.unpooling(pooled + kit.batch(pooled.shape), x, C.MAX_UNPOOLING, (2, 2), strides)


@case(batches=TWO_IMAGES)
def roi_pooling(kit):
    boxes = kit.batch((3, 4), cycling(0, 0, 9, 9, 4, 2, 11, 7, 5, 1, 5, 3), gradient=False)
    # No taller than wide: CNTK's gradient on a CPU takes the width for the height.
    return C.roipooling(kit.batch((2, 5, 6)), boxes, C.MAX_POOLING, (2, 2), 0.5)


# One crop to a case, because in CNTK its gradient erases those of the input's other users.
@case({"manual": {"offsets": (2, 1)}, "automatic": {"offsets": None}}, batches=TWO_IMAGES)
def crop(kit, offsets):
    x = kit.batch((1, 5, 6))
    smaller = C.convolution(kit.parameter(1, 1, 3, 3), x, auto_padding=[False])
    return C.crop_manual(x, smaller, *offsets) if offsets else C.crop_automatic(x, smaller)


@case(batches=((1,),), gradients=False)
def proposal_layer(kit):
    library = os.path.join(os.path.dirname(C.__file__), "libs", "Cntk.ProposalLayerLib-2.7")
    C.register_native_user_function("ProposalLayerOp", library, "CreateProposalLayer")
    scores, shifts = kit.batch((6, 3, 3), uniform(0, 1)), kit.batch((12, 3, 3), uniform(-0.3, 0.3))
    image_size = kit.batch(6, cycling(48))
    options = {"feat_stride": 16, "scales": [2]}
    for mode in ("train_", "test_"):
        limits = {"pre_nms_topN": 20, "post_nms_topN": 8, "nms_thresh": 0.6, "min_size": 4.0}
        options.update({mode + name: limit for name, limit in limits.items()})
    return C.native_user_function("ProposalLayerOp", [scores, shifts, image_size], options)
