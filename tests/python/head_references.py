"""The heads' losses in NumPy float64, straight from their formulas."""

import numpy as np


def cosines(data, weight, sub_centers=1):
    u, v = (m / np.linalg.norm(m, axis=1, keepdims=True) for m in (data, weight))
    return (u @ v.T).reshape(len(data), -1, sub_centers).max(axis=2)


def monotone_cos(phi):
    k = np.floor(phi / np.pi)
    return (-1.0) ** k * np.cos(phi) - 2 * k


def cross_entropy(data, weight, label, target, sub_centers=1, label_smoothing=0.0, others=None):
    """`target` maps the angles to the targets' logits over the scale, which is 64.

    `others` maps all cosines and those angles to the other classes'.
    """
    logits = cosines(data, weight, sub_centers)
    at = np.arange(len(label)), label
    theta = np.arccos(logits[at])
    logits = logits if others is None else others(logits, theta[:, None])
    logits[at] = target(theta)
    log_p = 64 * logits - np.logaddexp.reduce(64 * logits, axis=1, keepdims=True)
    loss = -(1 - label_smoothing) * log_p[at] - label_smoothing * log_p.mean(axis=1)
    return np.where(label == -1, 0, loss)


def arc(margin):
    return lambda theta: monotone_cos(theta + margin)


def cos(margin):
    return lambda theta: np.cos(theta) - margin


def ada_statistics(data, label, mean=20.0, std=100.0, rate=0.01):
    lengths = np.linalg.norm(data[label != -1].astype("float64"), axis=1)
    return mean + rate * (lengths.mean() - mean), std + rate * (lengths.std(ddof=1) - std)


def ada(data, mean, std, h=0.333):
    q = np.clip(h * (np.linalg.norm(data, axis=1) - mean) / (std + 0.001), -1, 1)
    return lambda theta: np.cos(np.clip(theta - 0.4 * q, 0.001, np.pi - 0.001)) - 0.4 * (1 + q)


def curricular_t(data, weight, label, t=0.0, sub_centers=1):
    targets = cosines(data, weight, sub_centers)[np.arange(len(label)), label]
    return 0.99 * t + 0.01 * targets[label != -1].mean()


def curricular_face(data, weight, label, t, **options):
    def target(theta):
        return np.where(theta + 0.5 > np.pi, np.cos(theta) - 0.5 * np.sin(0.5), np.cos(theta + 0.5))

    def others(c, theta):
        return np.where(c > np.cos(theta + 0.5), c * (t + c), c)

    return cross_entropy(data, weight, label, target, others=others, **options)


def mag_face(data, weight, label, **options):
    a = np.clip(np.linalg.norm(data, axis=1), 10, 110)
    margin = 0.45 + (0.8 - 0.45) * (a - 10) / (110 - 10)
    regulariser = np.where(label == -1, 0, 35 * (1 / a + a / 110**2))
    return cross_entropy(data, weight, label, arc(margin), **options) + regulariser
