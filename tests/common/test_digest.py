import torch


def test_a_digest_sees_any_changed_bit_and_any_swap():
    from fastai_dist.common.digest import digest

    tensor = torch.randn(5001, generator=torch.Generator().manual_seed(0))
    variants = [tensor, -tensor, tensor[1:], tensor.view(3, -1), tensor.half()]
    variants += [tensor[:2048].double(), -tensor[:2048].double()]
    for one, other in [(0, 1), (0, 2), (0, 2048), (7, 5000), (4999, 5000)]:
        variants += [tensor.clone(), tensor.clone()]
        variants[-1][[one, other]] = tensor[[other, one]]
        variants[-2].view(torch.int32)[other] ^= 1 << one % 31
    order, square = torch.arange(8), torch.eye(1024, dtype=torch.float64)
    variants += [order, order.flip(0), square, square.flip(0), square.to_sparse(), square.flip(0).to_sparse()]
    variants += [order > 3, order < 4, tensor[0], tensor[:0], tensor[::2][:1], tensor * 1j, (tensor * 1j).conj()]
    assert len({digest([variant]) for variant in variants}) == len(variants)
    assert digest([tensor[1:], square.T]) == digest([tensor[1:].clone(), square]) != digest([square, tensor[1:]])
