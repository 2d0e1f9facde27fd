#include "solver.hpp"

#include <stdexcept>

#include "dense_source.hpp"
#include "node_solver.hpp"
#include "sparse_source.hpp"

namespace netinterp {
namespace {

constexpr int kNodesPerTask = 8;

void require(bool condition, const char* message) {
    if (!condition) throw std::invalid_argument(message);
}

void validate(const Problem& problem, int p, int n_threads) {
    require(n_threads > 0, "n_threads must be at least 1, or None for every core.");
    require(problem.penalty.size() == static_cast<std::size_t>(p), "There must be one penalty for each node.");
    for (const double penalty : problem.penalty)
        require(penalty >= 0 && std::isfinite(penalty), "penalty must be finite and not negative.");
    require(problem.tol > 0 && std::isfinite(problem.tol), "tol must be finite and positive.");
    require(problem.max_iter > 0, "max_iter must be at least 1.");
    int previous = -1;
    for (const int node : problem.nodes) {
        require(previous < node && node < p, "nodes must be increasing rows of the matrix.");
        previous = node;
    }
    require(problem.start.empty() || problem.start.size() == problem.penalty.size(), "start has the wrong shape.");
    for (int i = 0; i < static_cast<int>(problem.start.size()); ++i) {
        previous = -1;
        for (const auto [column, value] : problem.start[i].entries) {
            require(previous < column && column < p && column != i && std::abs(value) < 1e12,
                    "start must be a result of this solver.");
            previous = column;
        }
    }
}

const Kernels& find_kernels(const std::string& name) {
    std::string known;
    for (const Kernels* kernels : available_kernels()) {
        if (name == kernels->name) return *kernels;
        known += std::string(known.empty() ? "" : ", ") + kernels->name;
    }
    throw std::invalid_argument("This processor has no vector path '" + name + "'. Choose from: " + known + ".");
}

// Each thread makes a source of its own. With `follow`, it goes on from a node to that node's strongest neighbour
// that is still waiting, which needs much the same data and finds it in the cache.
template <class MakeSource>
std::vector<Row> solve_nodes(const Problem& problem, const Kernels& kernels, Team& team, bool follow,
                             MakeSource make_source) {
    std::vector<Row> rows(problem.penalty.size());
    std::vector<std::atomic<bool>> waiting(rows.size());
    for (const int node : problem.nodes) waiting[node].store(true, std::memory_order_relaxed);
    const auto strongest_waiting = [&](const Row& row) {
        Entry best{-1, 0};
        for (const auto [column, value] : row.entries) {
            const double size = std::abs(value) * waiting[column].load(std::memory_order_relaxed);
            if (size > best.value) best = {column, size};
        }
        return best.column;
    };
    const int count = static_cast<int>(problem.nodes.size());
    team.run(round_up(count, kNodesPerTask) / kNodesPerTask, [&] {
        auto source = make_source();
        NodeSolver solver(problem, *source, kernels, team);
        return [&, source = std::move(source), solver = std::move(solver)](int task) mutable {
            for (int k = task * kNodesPerTask; k < std::min(count, (task + 1) * kNodesPerTask); ++k) {
                int node = problem.nodes[k];
                if (!follow) rows[node] = solver.solve(node);
                for (; follow && node >= 0 && waiting[node].exchange(false); node = strongest_waiting(rows[node])) {
                    team.checkpoint();
                    rows[node] = solver.solve(node);
                }
            }
        };
    });
    return rows;
}

}  // namespace

std::vector<std::string> vector_paths() {
    std::vector<std::string> names;
    for (const Kernels* kernels : available_kernels()) names.emplace_back(kernels->name);
    return names;
}

std::vector<Row> solve(const Matrix& matrix, const Problem& problem, int n_threads, const std::string& vector_path,
                       const std::function<void()>& poll) {
    validate(problem, matrix.size(), n_threads);
    const Kernels& kernels = find_kernels(vector_path);
    Team team(n_threads, poll);
    const Sketch sketch(matrix, kernels, team);
    return solve_nodes(problem, kernels, team, false,
                       [&] { return std::make_unique<DenseSource>(matrix, sketch, kernels); });
}

std::vector<Row> solve(const SparseRows& rows, const Problem& problem, int n_threads,
                       const std::string& vector_path, const std::function<void()>& poll) {
    validate(problem, rows.by_column.lines, n_threads);
    const Kernels& kernels = find_kernels(vector_path);
    Team team(n_threads, poll);
    const SparseGram gram(rows, kernels, team);
    LeaderBoard board(gram.size());
    return solve_nodes(problem, kernels, team, true,
                       [&] { return std::make_unique<SparseSource>(gram, board, problem.penalty, kernels, team); });
}

}  // namespace netinterp
