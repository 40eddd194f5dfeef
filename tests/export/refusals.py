"""Which of torch's operators and layers are refused for at least one of their samples, and why."""

from fnmatch import fnmatchcase

# What the error says, and the names that get it. A name may have wildcards, and a dtype after a colon.
REFUSALS = {
    # Neither a rule nor torch's exporter has a form for these.
    "it has no rule": """
        cholesky_inverse cholesky_solve lu lu_solve lu_unpack matrix_exp ormqr pinverse svd triangular_solve
        linalg.cholesky_ex linalg.cond linalg.eig* linalg.householder_product linalg.inv_ex linalg.ldl_*
        linalg.lu* linalg.matrix_rank* linalg.matrix_sqrth linalg.pinv* linalg.polar linalg.qr
        linalg.solve_ex linalg.svd* linalg.tensorinv linalg.tensorsolve linalg.vander

        erfinv i0 igamma igammac mvlgamma.* polygamma.* special.airy_ai special.*bessel_*
        special.i0e special.i1 special.i1e special.ndtri special.polygamma.* special.zeta

        chalf combinations frexp gcd grid_sampler_3d hash_tensor histogram lcm mode nextafter nonzero_static
    """,
    "has no argument 'unsafe'": "_segment_reduce.*",
    "ONNX has no singular values": "norm.nuc",
    "doubles would round it": """
        nn.functional.conv?d:int64 nn.functional.conv_transpose?d:int64 nn.functional.avg_pool?d:int64
        nn.functional.local_response_norm:int64
    """,
    "how a tensor lies in memory": "as_strided_copy as_strided_scatter",
    # Private operators, and those that resize a tensor's storage.
    "which a saved model may not": """
        _batch_norm_with_update _chunk_cat _native_batch_norm_legit _softmax_backward_data
        _unsafe_masked_index* _upsample_bilinear2d_aa max_pool2d_with_indices_backward slice torch.ops.aten.*
        nn.functional.linear_cross_entropy.chunked* nn.LinearCrossEntropyLoss resize_ resize_as_
    """,
    # These do not run on tensors without data.
    "it cannot be traced here": "corrcoef cov geqrf histogram histogramdd linalg.lstsq* to_sparse",
    "takes a tensor's values out of torch": "histogramdd",
    "returns no tensor": "broadcast_shapes",
}


def matches(entry, name, dtype):
    pattern, _, only = entry.partition(":")
    return fnmatchcase(name, pattern) and (not only or str(dtype) == f"torch.{only}")


def assert_refused_as_listed(name, dtype, errors):
    listed = {why for why, text in REFUSALS.items() if any(matches(x, name, dtype) for x in text.split())}
    unlisted = [error for error in errors if not any(why in error for why in listed)]
    assert not unlisted, f"not listed: {unlisted[0]}"
    assert [why for why in listed if not any(why in error for error in errors)] == [], "no longer refused"
