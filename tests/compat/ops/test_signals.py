from program_support import assert_program_parity
from support import randn


def test_frames_windows_and_transforms():
    def program(tf):
        x, free = tf.placeholder(tf.float32, [None, 21]), tf.placeholder(tf.float32, [None, 2])
        n = tf.placeholder(tf.int32, [])
        spectra, inverse = (
            tf.signal.stft(x, 6, 3, pad_end=True),
            tf.signal.inverse_stft_window_fn(3),
        )
        fixed = [
            tf.signal.frame(x, 4, 3),
            tf.signal.frame(x, 4, 5, True, 9.0),
            tf.signal.overlap_and_add(tf.reshape(x, [-1, 3, 7]), 2),
            spectra,
            tf.signal.stft(x, 5, 4, 6, tf.signal.hamming_window),
            tf.signal.inverse_stft(spectra, 6, 3, window_fn=inverse),
            tf.signal.inverse_stft(spectra, 10, 4, 8),
            tf.signal.linear_to_mel_weight_matrix(4, 9, 16000, 40.0, 7800.0),
            *(tf.signal.hann_window(size, size != 4) for size in (1, 4, 5, 6)),
        ]
        others = [tf.signal.frame(free, n, 2, True, axis=0), tf.signal.frame(free, 9, 2, axis=0)]
        others += [tf.signal.stft(free[:, 0], n, 1), *tf.gradients(fixed[5] ** 2, x)]
        feeds = {x: randn(2, 21), free: randn(7, 2), n: 3}
        return str([y.shape.as_list() for y in fixed]), tf.Session().run(fixed + others, feeds)

    assert_program_parity(program)
