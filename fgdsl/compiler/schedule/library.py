"""The names that generated code may use, and where each comes from."""

LIBRARY = {
    name: module
    for module, names in {
        "fgdsl.alternation": "gibbs modes pinning",
        "fgdsl.errors": "Span",
        "fgdsl.fitting": "conjugate coupled gradients points products response ties",
        "fgdsl.fitting.enumeration": "States",
        "fgdsl.fitting.fit": "fit",
        "fgdsl.fitting.grid": "Scalar",
        "fgdsl.fitting.sweep": "Prior",
        "fgdsl.partitions.interface": "partitioned",
        "fgdsl.partitions.visit": "Share",
        "fgdsl.regions": "discrete gaussian sequential",
        "fgdsl.rules": "averages equality interval mixture noise normal piecewise plates predict probit quadrature "
        "registry",
        "fgdsl.rules.distributions": "Bernoulli Beta Binomial Categorical Certain Dirichlet Flip Gamma Laplace Logit "
        "LogPoisson Normal Poisson Probit StudentT Wishart",
        "fgdsl.runtime": "checks definitions ep fields forward nonlinear results sampling tables",
        "fgdsl.runtime.axes": "Axis",
        "fgdsl.runtime.interface": "interface",
        "fgdsl.tracing": "plain",
    }.items()
    for name in names.split()
}
