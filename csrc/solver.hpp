// For each node i: minimise b'Rb / 2 - R[i]'b + penalty[i] * |b|_1, with b[i] = 0. Knows nothing of Python.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "compressed.hpp"
#include "matrix.hpp"

namespace netinterp {

struct Entry {
    int column;
    double value;
};

struct Row {
    std::vector<Entry> entries;  // by column
    double residual = 0;         // an upper bound on the KKT residual
};

struct Problem {
    std::vector<double> penalty;  // for every node
    std::vector<int> nodes;       // those to solve, increasing
    std::vector<Row> start;       // for every node, or empty to start from zero
    double tol;
    int max_iter;
};

// Stands for R = Z'Z, where column j of Z is that of these rows, less its mean, times scale[j]. The means are
// subtracted after multiplying, so none may be many times its column's deviation.
struct SparseRows {
    Compressed by_row, by_column;
    const double *mean, *deviation, *scale;
};

// Each column's mean and standard deviation.
void describe(const Compressed& columns, double* means, double* deviations);

// The names of the vector paths that this processor can run, fastest first.
std::vector<std::string> vector_paths();

// One row for every node, the same on any number of threads. Throws std::invalid_argument for a bad problem.
// `poll` is called on this thread about ten times a second, and may throw to abandon the work.
std::vector<Row> solve(const Matrix& matrix, const Problem& problem, int n_threads, const std::string& vector_path,
                       const std::function<void()>& poll);
std::vector<Row> solve(const SparseRows& rows, const Problem& problem, int n_threads,
                       const std::string& vector_path, const std::function<void()>& poll);

}  // namespace netinterp
