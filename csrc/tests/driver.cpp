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
    Problem problem{std::vector<double>(matrix.size(), penalty), {}, {}, 1e-5, 1000};
    for (int i = 0; i < matrix.size(); ++i) problem.nodes.push_back(i);
    return problem;
}

void expect_optimal(Matrix matrix, const Problem& problem, const std::vector<Row>& rows) {
    for (const int i : problem.nodes) {
        expect(rows[i].residual <= problem.tol, "every node converges");
        for (int j = 0; j < matrix.size(); ++j) {
            double gradient = matrix(i, j), own = 0;
            for (const auto [column, value] : rows[i].entries) {
                gradient -= value * matrix(column, j);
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
                    previous = solve(matrix, problem, 3, path, [] {});
                    expect_optimal(matrix, problem, previous);
                }
            }
        }
    }
}

void check_failures(const std::string& path) {
    constexpr int p = 400;
    std::vector<double> matrix = correlation(200, p, 3);
    const Matrix view(matrix.data(), p);
    const Problem problem = problem_for(view, 1e-4);
    expect_throw<std::runtime_error>("an interruption arrives", [&] {
        solve(view, problem, 3, path, [] { throw std::runtime_error("stop"); });
    });
    for (const double bad : {std::nan(""), HUGE_VAL, 1e300, -0.9}) {
        matrix[p * p - 2] = bad;
        expect_throw<std::invalid_argument>("a bad entry is refused",
                                            [&] { solve(view, problem, 3, path, [] {}); });
    }
    const std::vector<float> indefinite{1, 0.5, 0.5, 0.5, 1, -3, 0.5, -3, 1};
    // An indefinite matrix may have a saddle point that meets the KKT conditions. Any that is claimed must be real.
    Problem unbounded = problem_for({indefinite.data(), 3}, 0.1);
    const std::vector<Row> rows = solve({indefinite.data(), 3}, unbounded, 2, path, [] {});
    for (const int node : {0, 1, 2}) {
        unbounded.nodes = {node};
        if (rows[node].residual <= unbounded.tol) expect_optimal({indefinite.data(), 3}, unbounded, rows);
    }
}

// Both layouts of sparse rows, with each column scaled to unit variance.
class Sparse {
public:
    // entry(row, column) is called once for each.
    template <class Function>
    Sparse(int n, int p, bool narrow, Function entry) : mean_(p), deviation_(p), scale_(p) {
        std::vector<std::vector<Entry>> rows(n), columns(p);
        for (int k = 0; k < n; ++k)
            for (int j = 0; j < p; ++j)
                if (const float x = entry(k, j)) rows[k].push_back({j, x}), columns[j].push_back({k, x});
        data = {by_row_.fill(rows, p, narrow), by_column_.fill(columns, n, narrow), mean_.data(), deviation_.data(),
                scale_.data()};
        describe(data.by_column, mean_.data(), deviation_.data());
        for (int j = 0; j < p; ++j) scale_[j] = deviation_[j] > 0 ? 1 / (deviation_[j] * std::sqrt(n)) : 0;
    }

    void expect_optimal(const Problem& problem, const std::vector<Row>& rows) const {
        for (const int i : problem.nodes) {
            expect(rows[i].residual <= problem.tol, "every sparse node converges");
            std::vector<double> b(mean_.size()), residual(data.by_row.lines);
            for (const auto [column, value] : rows[i].entries) b[column] = value;
            expect(b[i] == 0, "no node predicts itself");
            b[i] = -1;
            double total = 0;
            for (int k = 0; k < data.by_row.lines; ++k) {
                data.by_row.for_each(k, [&](int j, double x) { residual[k] -= b[j] * scale_[j] * x; });
                total += residual[k];
            }
            for (int j = 0; j < data.by_column.lines; ++j) {
                double gradient = -mean_[j] * total * scale_[j];
                data.by_column.for_each(j, [&](int k, double x) { gradient += residual[k] * x * scale_[j]; });
                const double t = problem.penalty[i];
                const double violation =
                    b[j] == 0 ? std::abs(gradient) - t : std::abs(gradient - std::copysign(t, b[j]));
                expect(j == i || violation <= rows[i].residual + 1e-11, "the sparse certificate is true");
            }
        }
    }

    SparseRows data;

private:
    struct Arrays {
        Compressed fill(const std::vector<std::vector<Entry>>& lines, int length, bool as_narrow) {
            for (const auto& line : lines) {
                for (const auto [index, value] : line) indices.push_back(index), wide.push_back(value);
                starts.push_back(indices.size());
            }
            narrow.assign(wide.begin(), wide.end());
            return {static_cast<int>(lines.size()),      length,     starts.data(), indices.data(),
                    as_narrow ? narrow.data() : nullptr, wide.data()};
        }
        std::vector<std::int64_t> starts{0};
        std::vector<int> indices;
        std::vector<float> narrow;
        std::vector<double> wide;
    } by_row_, by_column_;
    std::vector<double> mean_, deviation_, scale_;
};

Problem problem_for(const Sparse& rows, double penalty) {
    return problem_for(Matrix(static_cast<const float*>(nullptr), rows.data.by_column.lines), penalty);
}

// Columns from frequent to rare or all rare, with a twin and a dead one; then a hub, and an interruption.
void check_sparse(const std::string& path) {
    std::mt19937 random(0);
    std::uniform_real_distribution<float> uniform;
    for (const int p : {1, 2, 17, 33, 300}) {
        for (const auto& [n, frequent] : {std::pair{1, 0.f}, {20, 0.9f}, {400, 0.9f}, {400, 0.f}}) {
            float first = 0;
            const Sparse rows(n, p, p % 2, [&, frequent = frequent](int, int j) {
                const float x = uniform(random) < frequent / (1 + j / 3) + 0.006f ? 1 + uniform(random) : 0;
                return j == 0 ? first = x : j == 1 ? first : j == 2 ? 0 : x;
            });
            for (const double penalty : {0.2, 0.03}) {
                const Problem problem = problem_for(rows, penalty);
                rows.expect_optimal(problem, solve(rows.data, problem, 3, path, [] {}));
            }
        }
    }
    constexpr int p = 3400;
    const Sparse hub(2 * p, p, true, [&](int k, int j) {
        return j == 0 ? k < p : j == k ? 1 + uniform(random) : 0;
    });
    Problem problem = problem_for(hub, 1e-3);
    expect_throw<std::runtime_error>("a sparse interruption arrives", [&] {
        solve(hub.data, problem, 3, path, [] { throw std::runtime_error("stop"); });
    });
    problem.nodes = {0};
    const std::vector<Row> rows = solve(hub.data, problem, 3, path, [] {});
    expect(rows[0].entries.size() > 3072, "the hub is solved on its columns");
    hub.expect_optimal(problem, rows);
}

// Rows are sums of two directions, among which are twins and a dead one. The last row is not finite.
void check_pursuit(const Kernels& kernels, int n_neurons, int n_latents, int max_active) {
    constexpr int n_rows = 150;
    const std::vector<double> precise = correlation(n_neurons, n_latents, 0);
    const std::vector<float> gram(precise.begin(), precise.end());
    // Each row is twice one direction and once another.
    const auto first = [&](int row) { return row % n_latents; };
    const auto second = [&](int row) { return row / 7 % n_latents; };
    std::vector<float> projections(n_rows * n_latents);
    for (int i = 0; i < n_rows * n_latents; ++i) {
        const int row = i / n_latents, latent = i % n_latents;
        projections[i] = 2 * gram[first(row) * n_latents + latent] + gram[second(row) * n_latents + latent];
    }
    if (n_latents) projections.back() = std::nanf("");
    std::vector<std::int64_t> chosen(n_rows * max_active);
    pursue({gram.data(), projections.data(), n_rows, n_latents, max_active, 1e-3f, 0.1f}, chosen.data(), kernels, 3,
           [] {});
    for (const std::int64_t latent : chosen) expect(-1 <= latent && latent < n_latents, "every index is a latent or -1");
    for (int row = 0; row + 1 < n_rows && n_latents && n_neurons >= 200 && max_active > 2; ++row) {
        if (first(row) < 3 || second(row) < 3 || first(row) == second(row)) continue;  // A duplicate, or dead.
        const std::int64_t* found = chosen.data() + row * max_active;
        expect(found[0] == first(row) && found[1] == second(row) && found[2] == -1, "the two directions are found");
    }
}

}  // namespace

int main() {
    for (const Kernels* kernels : available_kernels())
        for (const int n_latents : {0, 1, 2, 5, 70})
            for (const int max_active : {1, 10, 100})
                for (const int n_neurons : {3, 200}) check_pursuit(*kernels, n_neurons, n_latents, max_active);
    for (const std::string& path : vector_paths()) {
        check_solutions(path);
        check_failures(path);
        check_sparse(path);
        std::printf("%s: ok\n", path.c_str());
    }
}
