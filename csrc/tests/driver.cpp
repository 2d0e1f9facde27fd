// Drives the solver without Python, for the sanitizers: awkward sizes, singular matrices, bad input, interruption.
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <random>
#include <stdexcept>

#include "../coder.hpp"
#include "../solver.hpp"

using namespace netinterp;

namespace {

void expect(bool condition, const char* what) {
    if (condition) return;
    std::fprintf(stderr, "FAILED: %s\n", what);
    std::exit(1);
}

// Neurons that share one factor, with a duplicate and a dead one where there is room.
std::vector<double> correlation(int n, int p, double shared) {
    std::mt19937 random(p);
    std::normal_distribution<double> normal;
    std::vector<double> matrix(p * p), row(p), norms(p);
    for (int k = 0; k < n; ++k) {
        const double factor = shared * normal(random);
        for (double& value : row) value = factor + normal(random);
        if (p > 3) row[1] = row[0], row[2] = 0;
        for (int i = 0; i < p * p; ++i) matrix[i] += row[i / p] * row[i % p];
    }
    for (int i = 0; i < p; ++i) norms[i] = std::sqrt(matrix[i * p + i]) + 1e-300;
    for (int i = 0; i < p * p; ++i) matrix[i] = matrix[i] / norms[i / p] / norms[i % p];
    return matrix;
}

Problem problem_for(Matrix matrix, double penalty) {
    Problem problem{matrix, std::vector<double>(matrix.size(), penalty), {}, {}, 1e-5, 1000};
    for (int i = 0; i < matrix.size(); ++i) problem.nodes.push_back(i);
    return problem;
}

void expect_optimal(const Problem& problem, const std::vector<Row>& rows) {
    for (const int i : problem.nodes) {
        expect(rows[i].residual <= problem.tol, "every node converges");
        for (int j = 0; j < problem.matrix.size(); ++j) {
            double gradient = problem.matrix(i, j), own = 0;
            for (const auto [column, value] : rows[i].entries) {
                gradient -= value * problem.matrix(column, j);
                if (column == j) own = value;
            }
            const double t = problem.penalty[i];
            const double violation = own == 0 ? std::abs(gradient) - t : std::abs(gradient - std::copysign(t, own));
            expect(j == i ? own == 0 : violation <= rows[i].residual + 1e-12, "the certificate is true");
        }
    }
}

template <class Error, class Function>
void expect_throw(const char* what, Function function) {
    try {
        function();
    } catch (const Error&) {
        return;
    }
    expect(false, what);
}

void check_solutions(const std::string& path) {
    for (const int p : {0, 1, 2, 15, 16, 17, 32, 33, 70, 130}) {
        for (const auto& [n, shared] : {std::pair{300, 0.5}, {300, 30.0}, {10, 1.0}}) {
            const std::vector<double> wide = correlation(n, p, shared);
            const std::vector<float> narrow(wide.begin(), wide.end());
            for (const Matrix matrix : {Matrix(wide.data(), p), Matrix(narrow.data(), p)}) {
                std::vector<Row> previous;
                for (const double penalty : {0.2, 0.01}) {
                    Problem problem = problem_for(matrix, penalty);
                    problem.start = previous;
                    previous = solve(problem, 3, path, [] {});
                    expect_optimal(problem, previous);
                }
            }
        }
    }
}

void check_failures(const std::string& path) {
    constexpr int p = 400;
    std::vector<double> matrix = correlation(200, p, 3);
    Problem problem = problem_for({matrix.data(), p}, 1e-4);
    expect_throw<std::runtime_error>("an interruption arrives",
                                     [&] { solve(problem, 3, path, [] { throw std::runtime_error("stop"); }); });
    for (const double bad : {std::nan(""), HUGE_VAL, 1e300, -0.9}) {
        matrix[p * p - 2] = bad;
        expect_throw<std::invalid_argument>("a bad entry is refused", [&] { solve(problem, 3, path, [] {}); });
    }
    const std::vector<float> indefinite{1, 0.5, 0.5, 0.5, 1, -3, 0.5, -3, 1};
    // An indefinite matrix may have a saddle point that meets the KKT conditions. Any that is claimed must be real.
    Problem unbounded = problem_for({indefinite.data(), 3}, 0.1);
    const std::vector<Row> rows = solve(unbounded, 2, path, [] {});
    for (const int node : {0, 1, 2}) {
        unbounded.nodes = {node};
        if (rows[node].residual <= unbounded.tol) expect_optimal(unbounded, rows);
    }
}

// Rows are sums of two directions, among which are twins and a dead one. The last row is not finite.
void check_codes(int n_neurons, int n_units, int max_active) {
    constexpr int n_rows = 300;
    const std::vector<double> gram = correlation(n_neurons, n_units, 1);
    std::vector<float> projections(n_rows * n_units), penalties(n_rows, 0.01f), codes(projections.size());
    for (int i = 0; i < n_rows * n_units; ++i) {
        const int row = i / n_units, unit = i % n_units;
        projections[i] = gram[row % n_units * n_units + unit] - 0.5 * gram[row / 7 % n_units * n_units + unit];
    }
    penalties.back() = std::nanf("");
    code({gram.data(), projections.data(), penalties.data(), n_rows, n_units, max_active}, codes.data(), 3, [] {});
    expect(n_units == 0 || std::isnan(codes.back()), "NaN goes through");
    for (int row = 0; row + 1 < n_rows; ++row) {
        const float* own = codes.data() + row * n_units;
        std::vector<double> left(projections.begin() + row * n_units, projections.begin() + (row + 1) * n_units);
        for (int i = 0; i < n_units * n_units; ++i) left[i % n_units] -= own[i / n_units] * gram[i];
        double level = penalties[row];
        for (const double each : left) level = std::max(level, each);
        int active = 0;
        for (int j = 0; j < n_units; ++j) {
            active += own[j] > 0;
            expect(own[j] == 0 || (own[j] > 0 && level - left[j] < 1e-4), "the codes are optimal at some penalty");
        }
        expect(active <= max_active, "the cap holds");
        expect(max_active < n_units || level < penalties[row] + 1e-4, "without a cap, that is the row's own");
    }
}

}  // namespace

int main() {
    for (const int n_units : {0, 1, 2, 5, 40})
        for (const int max_active : {1, 10, 100})
            for (const int n_neurons : {3, 200}) check_codes(n_neurons, n_units, max_active);
    for (const std::string& path : vector_paths()) {
        check_solutions(path);
        check_failures(path);
        std::printf("%s: ok\n", path.c_str());
    }
}
