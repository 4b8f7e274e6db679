"""float32 functions for the host with no call and no branch, so that its compiler vectorizes the loops around them.

They work in float64, to about 1e-9, so a result is within 0.53 of a unit in its last place.
"""

from tilewright.lang.ir import Helper

# Each polynomial is a least-squares fit of relative error: (2^r - 1) / r for |r| <= 1/2; erfc(t) exp(t^2) / u, where
# u = 2.5 / (2.5 + t), for t <= 10.5; and erf(t) / t in t^2 for t <= 1/2. Comparisons are written so that NaN passes.
HELPER = Helper(
    "",
    """
TW_FUNCTION double polynomial(double, double last) { return last; }
template <class... Rest> TW_FUNCTION double polynomial(double x, double first, Rest... rest) {
  return first + x * polynomial(x, rest...);
}
TW_FUNCTION double exp2_minus(double x, double subtrahend) {
  x = x < -200 ? -200 : x;
  x = x > 200 ? 200 : x;
  const double shifted = x + 0x1.8p52, r = x - (shifted - 0x1.8p52);
  const double scale = bit_cast<double>((bit_cast<u64>(shifted) + 1023) << 52);
  return (scale - subtrahend) + scale * r * polynomial(r, 0.6931471805846, 0.2402265091952, 0.05550410705402,
      0.009618057122066, 0.001333369323949, 0.0001546130263769, 1.524635825382e-05);
}
TW_FUNCTION double erfc_of_magnitude(float x) {
  const double t = __builtin_fabsf(x), u = 2.5 / (2.5 + t);
  return exp2_minus(t * t * -1.4426950408889634, 0) * u * polynomial(u, 0.2256720640591, 0.2257845647303,
      0.2062273339025, 0.1820167325803, 0.0700186908161, 0.241122635973, -0.3930376146268, 0.6606855124679,
      -0.7680560343224, 0.4889023932419, -0.1614234378693, 0.02208715900705);
}
TW_FUNCTION float host_exp2(float x) { return exp2_minus(x, 0); }
TW_FUNCTION float host_exp(float x) { return exp2_minus(x * 1.4426950408889634, 0); }
TW_FUNCTION float host_expm1(float x) { return __builtin_copysignf(exp2_minus(x * 1.4426950408889634, 1), x); }
TW_FUNCTION float host_tanh(float x) {
  const double grown = exp2_minus(x * 2.8853900817779268, 1);
  return __builtin_copysignf(grown / (grown + 2), x);
}
TW_FUNCTION float host_erfc(float x) {
  const double tail = erfc_of_magnitude(x);
  return 1 - __builtin_copysign(1, x) + __builtin_copysign(tail, x);
}
TW_FUNCTION float host_erf(float x) {
  const double t = __builtin_fabsf(x), far = 1 - erfc_of_magnitude(x);
  const double near = t * polynomial(t * t, 1.128379165554, -0.3761260840405, 0.1128281946877, -0.02675697190183,
      0.004717567410016);
  return __builtin_copysignf(t < 0.5 ? near : far, x);
}""",
)

NAMES = frozenset(("exp", "exp2", "expm1", "tanh", "erf", "erfc"))
