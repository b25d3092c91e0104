"""Synthetic text messages. One in twenty is rare, and has two keywords among its random words."""

import numpy as np

SYLLABLES = {
    "Latin": [a + b for a in "bdklmnprst" for b in "aeiou"],
    "Cyrillic": [a + b for a in "бдклмнпрст" for b in "аеиоу"],
    "Chinese": [chr(0x4E00 + 37 * i) for i in range(300)],
}
KEYWORDS = {
    "Latin": ["refund", "Refunded", "chargeback", "overcharged"],
    "Cyrillic": ["возврат", "Возвращена", "жалоба", "жалуюсь"],
    "Chinese": ["退款", "退货", "投诉", "欺诈"],
}


def make_messages(n_rows, seed=0, script="Latin"):
    """Return the texts and the mask of rare rows."""
    syllable_pairs = np.random.default_rng(0).choice(SYLLABLES[script], (400, 2))
    vocabulary = np.array(list(map("".join, syllable_pairs)), object)
    rng = np.random.default_rng(seed + 1)
    separator = "" if script == "Chinese" else " "
    rare = np.arange(n_rows) % 20 == 7
    texts = []
    for is_rare in rare:
        words = list(rng.choice(vocabulary, rng.integers(4, 14)))
        words += list(rng.choice(KEYWORDS[script], 2 if is_rare else 0))
        texts.append(separator.join(rng.permutation(words)))
    return texts, rare


def label_rounds(job, rare, rounds=(15, 15)):
    """Label one known positive, then rounds of the sizes in `rounds`. Return `job`."""
    job.learn([7], [1])
    for row_count in rounds:
        rows = np.array(job.pick(row_count).tolist())
        job.learn(rows, rare[rows])
    return job
