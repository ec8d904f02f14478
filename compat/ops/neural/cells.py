"""The recurrent cells. Their private attributes have TensorFlow's names, for subclasses."""

from functools import partial
from typing import Any

from torchtfutil.compat.ir import shapes, supervisor
from torchtfutil.compat.ir.exposed import names
from torchtfutil.compat.ops import arithmetic, arrangement, creation, initializers, tf_scopes
from torchtfutil.compat.ops.activations import activation_named
from torchtfutil.compat.ops.nests import map_structure, named_results
from torchtfutil.compat.ops.neural.connections import dropout
from torchtfutil.compat.ops.neural.custom_layers import Layer
from torchtfutil.compat.ops.neural.norm_layers import standardized
from torchtfutil.compat.ops.registry import provide, relay
from torchtfutil.compat.ops.tf_variables import get_variable
from torchtfutil.compat.trace import Tensor, convert
from torchtfutil.compat.trace.conversion import as_int

rnn_cell = partial(provide, "tensorflow.nn.rnn_cell tensorflow.contrib.rnn")
contrib_rnn = partial(provide, "tensorflow.contrib.rnn")
_sigmoid = activation_named("sigmoid")

LSTMStateTuple = rnn_cell()(named_results("LSTMStateTuple", "c h"))
LSTMStateTuple.dtype = property(lambda state: state.c.dtype)
LSTMStateTuple.EXPOSED |= names("dtype")


def with_batch(batch_size: Any, size: Any) -> list[Any]:
    """A shape, from one leaf of a cell's `state_size` or `output_size`."""
    sizes = (
        arrangement.reshape(size, [-1]) if isinstance(size, Tensor) else shapes.TensorShape(size)
    )
    return [batch_size, *sizes]


@rnn_cell()
class RNNCell(Layer):
    EXPOSED = Layer.EXPOSED | names("state_size output_size zero_state get_initial_state")

    @property
    def state_size(self) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define state_size")

    @property
    def output_size(self) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define output_size")

    def __call__(self, inputs: Any, state: Any, scope: Any = None) -> Any:  # type: ignore[override]
        def getter(getter: Any, *args: Any, **kwargs: Any) -> Any:
            return self._noted(getter(*args, **kwargs))

        outer = tf_scopes.get_variable_scope() if scope is None else scope
        with tf_scopes.variable_scope(outer, custom_getter=getter) as handle:
            return super().__call__(inputs, state, scope=None if scope is None else handle)

    def zero_state(self, batch_size: Any, dtype: Any) -> Any:
        if isinstance(batch_size, Tensor) and batch_size.static_shape == (1,):
            batch_size = batch_size[0]
        with tf_scopes.name_scope(f"{type(self).__name__}ZeroState"):
            make = partial(creation.zeros, dtype=dtype)
            return map_structure(lambda size: make(with_batch(batch_size, size)), self.state_size)

    def get_initial_state(
        self, inputs: Any = None, batch_size: Any = None, dtype: Any = None
    ) -> Any:
        if inputs is not None:
            batch_size, dtype = arrangement.shape_of(inputs)[0], convert(inputs).dtype
        if batch_size is None or dtype is None:
            raise ValueError("an initial state needs inputs, or a batch size and a type")
        return self.zero_state(batch_size, dtype)


@contrib_rnn()
class LayerRNNCell(RNNCell):
    """It makes its variables in `build`, with `add_variable`."""

    def __call__(self, inputs: Any, state: Any, scope: Any = None, **kwargs: Any) -> Any:  # type: ignore[override]
        return Layer.__call__(self, inputs, state, scope=scope, **kwargs)


def _product(kernel: Tensor, *parts: Any) -> Tensor:
    return arithmetic.matmul(arrangement.concat(parts, 1), kernel)


def _depth(inputs_shape: Any) -> int:
    if (depth := shapes.TensorShape(inputs_shape).with_rank(2).as_list()[1]) is None:
        raise ValueError(f"a cell needs to know the last size of its input, {inputs_shape}")
    return depth


@rnn_cell()
class BasicRNNCell(LayerRNNCell):
    def __init__(
        self,
        num_units: Any,
        activation: Any = None,
        reuse: Any = None,
        name: Any = None,
        dtype: Any = None,
        trainable: bool = True,
    ) -> None:
        super().__init__(trainable, name, dtype, _reuse=reuse)
        self._num_units, self._activation = as_int(num_units), _activation(activation)

    state_size = output_size = property(lambda self: self._num_units)

    def build(self, inputs_shape: Any) -> None:
        units = self._num_units
        self._kernel = self.add_weight("kernel", [_depth(inputs_shape) + units, units])
        self._bias, self.built = self.add_weight("bias", [units], initializer="zeros"), True

    def call(self, inputs: Any, state: Any) -> Any:
        output = relay(self._activation, _product(self._kernel, inputs, state) + self._bias)
        return output, output


def _activation(choice: Any) -> Any:
    return activation_named(choice or "tanh")


@rnn_cell()
class GRUCell(LayerRNNCell):
    def __init__(
        self,
        num_units: Any,
        activation: Any = None,
        reuse: Any = None,
        kernel_initializer: Any = None,
        bias_initializer: Any = None,
        name: Any = None,
        dtype: Any = None,
        trainable: bool = True,
    ) -> None:
        super().__init__(trainable, name, dtype, _reuse=reuse)
        self._num_units, self._activation = as_int(num_units), _activation(activation)
        self._kernel_initializer, self._bias_initializer = kernel_initializer, bias_initializer

    state_size = output_size = property(lambda self: self._num_units)

    def build(self, inputs_shape: Any) -> None:
        def pair(name: str, units: int, start: str) -> tuple[Any, Any]:
            shape = [_depth(inputs_shape) + self._num_units, units]
            kernel = self.add_weight(f"{name}/kernel", shape, None, self._kernel_initializer)
            return kernel, self.add_weight(
                f"{name}/bias", [units], None, self._bias_initializer or start
            )

        self._gate_kernel, self._gate_bias = pair("gates", 2 * self._num_units, "ones")
        self._candidate_kernel, self._candidate_bias = pair("candidate", self._num_units, "zeros")
        self.built = True

    def call(self, inputs: Any, state: Any) -> Any:
        gates = _sigmoid(_product(self._gate_kernel, inputs, state) + self._gate_bias)
        reset, kept = arrangement.split(gates, 2, 1)
        proposal = _product(self._candidate_kernel, inputs, reset * state) + self._candidate_bias
        output = kept * state + arithmetic.subtract(1, kept) * relay(self._activation, proposal)
        return output, output


@rnn_cell()
class LSTMCell(LayerRNNCell):
    def __init__(
        self,
        num_units: Any,
        use_peepholes: bool = False,
        cell_clip: Any = None,
        initializer: Any = None,
        num_proj: Any = None,
        proj_clip: Any = None,
        num_unit_shards: Any = None,
        num_proj_shards: Any = None,
        forget_bias: Any = 1.0,
        state_is_tuple: bool = True,
        activation: Any = None,
        reuse: Any = None,
        name: Any = None,
        dtype: Any = None,
        trainable: bool = True,
    ) -> None:
        super().__init__(trainable, name, dtype, _reuse=reuse)
        if num_unit_shards or num_proj_shards:
            supervisor.unsupported("an LSTM with partitioned variables")
        self._num_units, self._activation = as_int(num_units), _activation(activation)
        self._use_peepholes, self._cell_clip, self._proj_clip = use_peepholes, cell_clip, proj_clip
        self._initializer, self._num_proj = initializer, num_proj
        self._forget_bias, self._state_is_tuple = forget_bias, state_is_tuple

    output_size = property(lambda self: self._num_proj or self._num_units)

    @property
    def state_size(self) -> Any:
        sizes = LSTMStateTuple(self._num_units, self._num_proj or self._num_units)
        return sizes if self._state_is_tuple else sum(sizes)

    def build(self, inputs_shape: Any) -> None:
        units, weight = self._num_units, partial(self.add_weight, initializer=self._initializer)
        rows = _depth(inputs_shape) + (self._num_proj or units)
        self._kernel = weight("kernel", [rows, 4 * units])
        self._bias = weight("bias", [4 * units], initializer="zeros")
        if self._use_peepholes:
            peepholes = [weight(f"w_{gate}_diag", [units]) for gate in "fio"]
            self._w_f_diag, self._w_i_diag, self._w_o_diag = peepholes
        if self._num_proj:
            self._proj_kernel = weight("projection/kernel", [units, self._num_proj])
        self.built = True

    def call(self, inputs: Any, state: Any) -> Any:
        c, h = state if self._state_is_tuple else arrangement.split(state, [self._num_units, -1], 1)
        gates = _product(self._kernel, inputs, h) + self._bias
        let_in, proposal, kept, let_out = arrangement.split(gates, 4, 1)
        kept += self._forget_bias
        if self._use_peepholes:
            let_in, kept = let_in + self._w_i_diag * c, kept + self._w_f_diag * c
        c = _sigmoid(kept) * c + _sigmoid(let_in) * relay(self._activation, proposal)
        c = _clipped(c, self._cell_clip)
        if self._use_peepholes:
            let_out += self._w_o_diag * c
        h = _sigmoid(let_out) * relay(self._activation, c)
        if self._num_proj:
            h = _clipped(arithmetic.matmul(h, self._proj_kernel), self._proj_clip)
        return h, LSTMStateTuple(c, h) if self._state_is_tuple else arrangement.concat([c, h], 1)


def _clipped(x: Tensor, limit: Any) -> Tensor:
    return x if limit is None else arithmetic.clip_by_value(x, -limit, limit)


@rnn_cell()
class BasicLSTMCell(LSTMCell):
    def __init__(
        self,
        num_units: Any,
        forget_bias: Any = 1.0,
        state_is_tuple: bool = True,
        activation: Any = None,
        reuse: Any = None,
        name: Any = None,
        dtype: Any = None,
        trainable: bool = True,
    ) -> None:
        last = (forget_bias, state_is_tuple, activation, reuse, name, dtype, trainable)
        super().__init__(num_units, False, None, None, None, None, None, None, *last)


@contrib_rnn()
class LayerNormBasicLSTMCell(RNNCell):
    def __init__(
        self,
        num_units: Any,
        forget_bias: Any = 1.0,
        input_size: Any = None,
        activation: Any = None,
        layer_norm: bool = True,
        norm_gain: Any = 1.0,
        norm_shift: Any = 0.0,
        dropout_keep_prob: Any = 1.0,
        dropout_prob_seed: Any = None,
        reuse: Any = None,
    ) -> None:
        super().__init__(_reuse=reuse)
        self._num_units, self._activation = as_int(num_units), _activation(activation)
        self._forget_bias, self._layer_norm = forget_bias, layer_norm
        self._norm_gain, self._norm_shift = norm_gain, norm_shift
        self._keep_prob, self._seed = dropout_keep_prob, dropout_prob_seed

    output_size = property(lambda self: self._num_units)
    state_size = property(lambda self: LSTMStateTuple(self._num_units, self._num_units))

    def _norm(self, x: Tensor, scope: str) -> Tensor:
        if not self._layer_norm:
            return x
        gamma, beta = (
            get_variable(f"{scope}/{name}", x.dims[1:], x.dtype, initializers.constant(start))
            for name, start in (("gamma", self._norm_gain), ("beta", self._norm_shift))
        )
        return standardized(x, [1], [1], 1e-12, gamma, beta)

    def call(self, inputs: Any, state: Any) -> Any:
        (c, h), x, units = state, convert(inputs), self._num_units
        gates = _product(
            get_variable("kernel", [_depth(x.shape) + units, 4 * units], x.dtype), x, h
        )
        if not self._layer_norm:
            gates += get_variable("bias", [4 * units], x.dtype)
        parts, labels = arrangement.split(gates, 4, 1), ("input", "transform", "forget", "output")
        let_in, proposal, kept, let_out = map(self._norm, parts, labels)
        proposal = dropout(relay(self._activation, proposal), self._keep_prob, seed=self._seed)
        c = self._norm(
            _sigmoid(kept + self._forget_bias) * c + _sigmoid(let_in) * proposal, "state"
        )
        h = _sigmoid(let_out) * relay(self._activation, c)
        return h, LSTMStateTuple(c, h)
