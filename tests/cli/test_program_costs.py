import pytest

from podling.dry_run.cost import Cost, cost_of
from podling.dry_run.targets import Rates

CHIP = Rates(flops=100, traffic=10, network=1)
PRODUCT = """
%product (a: f32[4,8], b: f32[8,2]) -> f32[4,2] {
  %a = f32[4,8]{1,0} parameter(0)
  %b = f32[8,2]{1,0} parameter(1)
  ROOT %dot = f32[4,2]{1,0} dot(%a, %b), lhs_contracting_dims={1}, rhs_contracting_dims={0}
}
"""
PRODUCT_COST = Cost(flops=2 * 4 * 8 * 2, traffic=4 * (32 + 16 + 8))


def cost(inputs, *lines, before=""):
    """Of a program whose parameters %p0, %p1 and so on have these types."""
    parameters = [f"%p{i} = {kind} parameter({i})" for i, kind in enumerate(inputs.split())]
    body = "".join(f"  {line}\n" for line in (*parameters, *lines))
    return cost_of(f"HloModule m\n{before}\nENTRY %main () -> () {{\n{body}}}\n", CHIP)


def test_time_adds_the_three_at_their_rates():
    assert Cost(flops=200, traffic=30, network=4).seconds(CHIP) == 2 + 3 + 4


def test_other_text_is_refused():
    with pytest.raises(ValueError, match="expected HLO text"):
        cost_of("module @main {\n}", CHIP)


def test_a_fusion_moves_only_its_operands_and_results():
    fusion = "%f = f32[4,2]{1,0} fusion(%p0, /*index=1*/%p1), kind=kCustom, calls=%product"
    assert cost("f32[4,8] f32[8,2]", fusion, before=PRODUCT) == PRODUCT_COST


def test_views_are_free_and_narrow_types_count_by_their_bits():
    lines = ["%v = s4[64]{0} bitcast(%p0)", "%c = (s4[64], pred[3]) custom-call(%v, %p1)"]
    assert cost("s4[8,8] f8e4m3fn[5]", *lines) == Cost(traffic=32 + 3 + 32 + 5)


def test_a_tpus_tiles_and_typed_operands_are_read():
    line = "%c = bf16[8,128]{1,0:T(8,128)(2,1)S(1)} copy(bf16[8,128]{0,1:T(8,128)(2,1)} %p0)"
    assert cost("bf16[8,128]", line) == Cost(traffic=2 * 2048)


def test_a_batched_cublas_call():
    line = (
        '%g = (bf16[3,4,2], s8[16]) custom-call(%p0, %p1), custom_call_target="__cublas$lt$matmul",'
        ' backend_config={"dot_dimension_numbers":{"lhs_contracting_dimensions":["1"],'
        '"rhs_contracting_dimensions":["1"],"lhs_batch_dimensions":["0"]}}'
    )
    assert cost("bf16[3,8,4] bf16[3,8,2]", line).flops == 2 * 3 * 4 * 8 * 2


@pytest.mark.parametrize(
    ("target", "mask", "products"),
    [("Softmax", "NO_MASK", 2), ("Softmax", "CAUSAL", 1), ("SoftmaxDropoutBackward", "PADDING", 5)],
)
def test_attention(target, mask, products):
    line = (
        f'%a = (bf16[2,4,32,16]) custom-call(%p0), custom_call_target="__cudnn$fmha{target}", '
        'backend_config={"intermediate_tensor_shape":{"element_type":"BF16",'
        f'"dimensions":["2","4","32","32"]}},"mask_type":"{mask}"}}'
    )
    assert cost("bf16[2,32,4,16]", line).flops == products * 2 * (2 * 4 * 32 * 32) * 16
    windowed = line[:-1] + ',"sliding_window_length":16}'
    share = 0.75 if "CAUSAL" in mask else 0.5
    assert cost("bf16[2,32,4,16]", windowed).flops == share * cost("bf16[2,32,4,16]", line).flops


IMAGE, KERNEL, OUTPUT = "bf16[2,16,16,8]", "bf16[32,3,3,4]", "bf16[2,8,8,32]"


@pytest.mark.parametrize(
    ("target", "inputs", "result"),
    [
        ("Forward", f"{IMAGE} {KERNEL}", OUTPUT),
        ("BiasActivationForward", f"{IMAGE} {KERNEL}", OUTPUT),
        ("BackwardInput", f"{OUTPUT} {KERNEL}", IMAGE),
        ("BackwardFilter", f"{IMAGE} {OUTPUT}", KERNEL),
    ],
)
def test_all_passes_of_a_strided_grouped_convolution_cost_the_same(target, inputs, result):
    line = (
        f"%c = ({result}, u8[0]) custom-call(%p0, %p1), window={{size=3x3 stride=2x2 pad=1_1x1_1}},"
        " dim_labels=b01f_o01i->b01f, feature_group_count=2,"
        f' custom_call_target="__cudnn$conv{target}"'
    )
    assert cost(inputs, line).flops == 2 * (2 * 8 * 8 * 32) * (3 * 3 * 4)


@pytest.mark.parametrize(
    ("inputs", "window", "flops"),
    [
        ("f32[4,6,8] f32[6,8,2]", "size=6 stride=5 lhs_dilate=6", 2 * 6 * 4 * 8 * 2),
        ("f32[4,1,8] f32[6,8,2]", "size=6 pad=5_5 rhs_reversal=1", 2 * 6 * 4 * 8 * 2),
    ],
)
def test_a_product_that_a_tpu_writes_as_a_convolution(inputs, window, flops):
    line = f"%c = f32[4,6,2] convolution(%p0, %p1), window={{{window}}}, dim_labels=b0f_0io->b0f"
    assert cost(inputs, line).flops == flops


@pytest.mark.parametrize(
    ("right", "result", "call"),
    [
        ("[4,8,2]", "[64,2]", "ragged-dot(%p0, %p1, %p2), lhs_contracting_dims={1}"),
        ("[64,2]", "[4,8,2]", "ragged-dot(%p0, %p1, %p2), lhs_contracting_dims={0}"),
        ("[4,2,8]", "[64,2]", 'custom-call(%p2, %p0, %p1), custom_call_target="mosaic_gpu_v2"'),
        ("[64,2]", "[4,8,2]", 'custom-call(%p2, %p0, %p1), custom_call_target="mosaic_gpu_v2"'),
    ],
)
def test_a_grouped_product_takes_each_row_once(right, result, call):
    line = f"%r = f32{result} {call}, lhs_ragged_dims={{0}}"
    assert cost(f"f32[64,8] f32{right} s32[4]", line).flops == 2 * 64 * 8 * 2


def test_a_kernel_may_state_its_arithmetic():
    line = (
        '%k = f32[4] custom-call(%p0), custom_call_target="tpu_custom_call", '
        'backend_config={"custom_call_config":{"cost_estimate":{"flops":"77"}}}'
    )
    assert cost("f32[4]", line).flops == 77


@pytest.mark.parametrize(
    ("name", "result", "network"),
    [
        ("all-gather", "f32[64]", 256),
        ("all-reduce", "f32[16]", 128),
        ("reduce-scatter", "f32[4]", 64),
        ("all-to-all", "f32[16]", 64),
        ("collective-permute", "f32[16]", 64),
    ],
)
def test_a_collective_counts_once_in_each_of_its_forms(name, result, network):
    expected, both = Cost(network=network), f"((f32[16]), {result})"
    assert cost("f32[16]", f"%c = {result} {name}(%p0)") == expected
    halves = f"%s = {both} {name}-start(%p0)", f"%d = {result} {name}-done(%s)"
    assert cost("f32[16]", *halves) == expected
    inner = f"%w () -> () {{\n  %x = f32[16] parameter(0)\n  ROOT %c = {result} {name}(%x)\n}}"
    halves = f"%s = {both} async-start(%p0), calls=%w", f"%d = {result} async-done(%s)"
    assert cost("f32[16]", *halves, before=inner) == expected


@pytest.mark.parametrize(
    "groups",
    [
        "{{0,2,4,6},{1,3,5,7}}",
        "[2,4]<=[4,2]T(1,0)",
        "mesh['axis_0'=4,'axis_1'=2], device_ids=([4,2]T(1,0)) {'axis_0'}",
        "mesh['axis_0'=4,'axis_1'=2] {'axis_0':(1)2,'axis_1'}",
    ],
)
def test_a_device_does_not_send_its_own_share(groups):
    line = f"%c = f32[64] all-gather(%p0), replica_groups={groups}, dimensions={{0}}"
    assert cost("f32[16]", line).network == 192


def test_a_loop_counts_each_trip_or_says_that_it_cannot():
    loop = "%w = (f32[]) while(%p0), condition=%test, body=%product"
    counted = loop + ', backend_config={"known_trip_count":{"n":"5"}}'
    assert cost("f32[]", counted, before=PRODUCT) == Cost(5 * 128, 5 * 224)
    assert cost("f32[]", loop, before=PRODUCT) == Cost(128, 224, open_loops=1)


def test_a_loop_over_chunks_moves_each_chunk_once():
    loop = """
%fused () -> () {
  %all = f32[80] parameter(0)
  %into = f32[10,8] parameter(1)
  %at = s32[] parameter(2)
  %chunk = f32[8] dynamic-slice(%all, %at), dynamic_slice_sizes={8}
  %new = f32[8] negate(%chunk)
  %flat = f32[80] bitcast(%into)
  %update = f32[80] dynamic-update-slice(%flat, %new, %at)
  ROOT %shaped = f32[10,8] bitcast(%update)
}
%body () -> () {
  %state = (f32[80], f32[10,8], s32[]) parameter(0)
  %a = f32[80] get-tuple-element(%state), index=0
  %b = f32[10,8] get-tuple-element(%state), index=1
  %i = s32[] get-tuple-element(%state), index=2
  ROOT %f = f32[10,8] fusion(%a, %b, %i), kind=kLoop, calls=%fused
}"""
    line = '%w = (f32[]) while(%p0), body=%body, backend_config={"known_trip_count":{"n":"10"}}'
    assert cost("f32[]", line, before=loop) == Cost(traffic=320 + 320 + 10 * 4)


@pytest.mark.parametrize(
    "branches",
    [
        "branch_computations={%cheap, %product}",
        "true_computation=%cheap, false_computation=%product",
    ],
)
def test_a_conditional_costs_its_slower_branch(branches):
    cheap = "%cheap () -> () {\n  %x = f32[4] parameter(0)\n  ROOT %c = f32[4] copy(%x)\n}"
    line = f"%c = f32[4,2] conditional(%p0), {branches}"
    assert cost("pred[]", line, before=PRODUCT + cheap) == PRODUCT_COST
