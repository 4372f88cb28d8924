"""What apex's kernels compute, in float64 and one weight at a time, with no code of amp_kit's."""

import math

import torch


class Reference:
    """`groups` is a list of (weights, settings). The state dict is laid out as apex's."""

    def __init__(self, kind, groups, **options):
        self.update, self.options = getattr(self, kind), options
        self.groups = [([w.detach().double().clone() for w in ws], own) for ws, own in groups]
        self.weights = [w for ws, _ in self.groups for w in ws]
        self.state, self.count = [{} for _ in self.weights], 0

    def step(self, grads):
        self.count += 1
        grads = [grad.double() for grad in grads]
        self.norm = math.sqrt(sum(grad.square().sum() for grad in grads))
        settings = [self.options | own for ws, own in self.groups for _ in ws]
        for w, grad, state, own in zip(self.weights, grads, self.state, settings, strict=True):
            w -= self.update(w, grad, state, **own)

    def direction(self, w, g, state, intake, betas, eps, decay, bias_correction, adam_w_mode):
        g = g if adam_w_mode else g + decay * w
        m = state["exp_avg"] = betas[0] * state.get("exp_avg", 0) + intake * g
        v = state["exp_avg_sq"] = betas[1] * state.get("exp_avg_sq", 0) + (1 - betas[1]) * g * g
        if bias_correction:
            m, v = m / (1 - betas[0] ** self.count), v / (1 - betas[1] ** self.count)
        return m / (v.sqrt() + eps) + (decay * w if adam_w_mode else 0)

    def FusedAdam(self, w, g, state, lr, weight_decay=0, betas=(0.9, 0.999), eps=1e-8, **flags):
        flags = {"bias_correction": True, "adam_w_mode": True} | flags
        return lr * self.direction(w, g, state, 1 - betas[0], betas, eps, weight_decay, **flags)

    def FusedLAMB(self, w, g, state, lr, weight_decay=0.01, max_grad_norm=1, **flags):
        flags = {"bias_correction": True, "adam_w_mode": True} | flags
        intake = 0.1 if flags.pop("grad_averaging", True) else 1
        is_adaptive = flags.pop("use_nvlamb", False) or weight_decay != 0
        if self.norm > max_grad_norm:
            g = g * max_grad_norm / self.norm
        move = self.direction(w, g, state, intake, (0.9, 0.999), 1e-6, weight_decay, **flags)
        if is_adaptive and w.any() and move.any():
            move = move * w.norm() / move.norm()
        return lr * move

    def FusedSGD(self, w, g, state, lr, weight_decay=0, momentum=0, dampening=0, **flags):
        late = flags.get("wd_after_momentum")
        g = g if late else g + weight_decay * w
        if momentum:
            old = state.get("momentum_buffer")
            v = state["momentum_buffer"] = (
                g if old is None else momentum * old + (1 - dampening) * g
            )
            g = g + momentum * v if flags.get("nesterov") else v
        return lr * (g + weight_decay * w if late else g)

    def LARC(self, w, g, state, lr, weight_decay=0, trust_coefficient=0.02, clip=True, **sgd):
        if w.any() and g.any():
            rate = trust_coefficient * w.norm() / (g.norm() + weight_decay * w.norm() + 1e-8)
            g = (g + weight_decay * w) * (min(rate / lr, 1) if clip else rate)
        return self.FusedSGD(w, g, state, lr, **sgd)

    def state_dict(self, groups):
        """Given the groups' settings, which it does not know the defaults of."""
        counts = {"step": self.count} if "betas" in groups[0] else {}
        states = [{name: x.float() for name, x in state.items()} for state in self.state]
        return {"state": dict(enumerate(states)), "param_groups": [x | counts for x in groups]}


class TheirOwnLARC:
    """As scripts carry one: no Optimizer, no arguments to its methods, and writes to `.data`."""

    def __init__(self, optimizer, trust_coefficient=0.02, clip=True):
        self.optim, self.trust_coefficient, self.clip = optimizer, trust_coefficient, clip

    param_groups = property(lambda self: self.optim.param_groups)

    def __getstate__(self):
        return self.optim.__getstate__()

    def state_dict(self):
        return self.optim.state_dict()

    def load_state_dict(self, saved):
        self.optim.load_state_dict(saved)

    def zero_grad(self):
        self.optim.zero_grad()

    def step(self):
        decays = [group["weight_decay"] for group in self.param_groups]
        for group, decay in zip(self.param_groups, decays, strict=True):
            group["weight_decay"] = 0
            for p in group["params"]:
                size, slope = torch.norm(p.data), torch.norm(p.grad.data)
                if size and slope:
                    rate = self.trust_coefficient * size / (slope + decay * size + 1e-8)
                    p.grad.data += decay * p.data
                    p.grad.data *= min(rate / group["lr"], 1) if self.clip else rate
        self.optim.step()
        for group, decay in zip(self.param_groups, decays, strict=True):
            group["weight_decay"] = decay
