// The only file that knows Python. netinterp_captum/graph/lasso.py is its only caller.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <cstdint>
#include <optional>
#include <tuple>

#include "coder.hpp"
#include "solver.hpp"

namespace py = pybind11;
using namespace netinterp;

namespace {

template <class T>
using Array = py::array_t<T, py::array::c_style | py::array::forcecast>;
using Csr = std::tuple<Array<std::int64_t>, Array<int>, Array<double>>;

Matrix view(const py::array& matrix) {
    if (matrix.ndim() == 2 && matrix.shape(0) == matrix.shape(1)) {
        const int p = static_cast<int>(matrix.shape(0));
        if (py::isinstance<Array<float>>(matrix)) return {static_cast<const float*>(matrix.data()), p};
        if (py::isinstance<Array<double>>(matrix)) return {static_cast<const double*>(matrix.data()), p};
    }
    throw py::value_error("The matrix must be square, C-contiguous, and float32 or float64.");
}

// The arrays of a SciPy matrix whose format has been checked. Its lines have `length` entries.
using Lines = std::tuple<Array<std::int64_t>, Array<int>, py::array, int>;

Compressed view(const Lines& lines) {
    const auto& [starts, indices, values, length] = lines;
    const bool narrow = py::isinstance<Array<float>>(values);
    if (!(narrow || py::isinstance<Array<double>>(values)) || starts.size() < 1 || length < 1 ||
        starts.at(starts.size() - 1) > std::min(indices.size(), values.size()))
        throw py::value_error("Sparse values must be contiguous float32 or float64, with an index for each.");
    return {static_cast<int>(starts.size() - 1),
            length,
            starts.data(),
            indices.data(),
            narrow ? static_cast<const float*>(values.data()) : nullptr,
            narrow ? nullptr : static_cast<const double*>(values.data())};
}

std::vector<Row> from_csr(const Csr& csr) {
    const auto& [indptr, indices, values] = csr;
    std::vector<Row> rows;
    for (py::ssize_t i = 0; i + 1 < indptr.size(); ++i) {
        auto& entries = rows.emplace_back().entries;
        for (auto k = indptr.at(i), end = indptr.at(i + 1); k < end; ++k)
            entries.push_back({indices.at(k), values.at(k)});
    }
    return rows;
}

py::tuple to_csr_and_residuals(const std::vector<Row>& rows) {
    const auto p = static_cast<py::ssize_t>(rows.size());
    py::ssize_t total = 0;
    for (const Row& row : rows) total += row.entries.size();
    Array<std::int64_t> indptr(p + 1);
    Array<int> indices(total);
    Array<double> values(total), residuals(p);
    int* index = indices.mutable_data();
    double* value = values.mutable_data();
    indptr.mutable_at(0) = 0;
    for (py::ssize_t i = 0; i < p; ++i) {
        for (const Entry entry : rows[i].entries) *index++ = entry.column, *value++ = entry.value;
        indptr.mutable_at(i + 1) = index - indices.data();
        residuals.mutable_at(i) = rows[i].residual;
    }
    return py::make_tuple(indptr, indices, values, residuals);
}

void raise_pending_signals() {
    const py::gil_scoped_acquire gil;
    if (PyErr_CheckSignals() != 0) throw py::error_already_set();
}

template <class Data>
py::tuple solve_released(const Data& data, const Array<double>& penalty, const Array<int>& nodes, double tol,
                         int max_iter, int n_threads, const std::string& vector_path, std::vector<Row> start) {
    const Problem problem{{penalty.data(), penalty.data() + penalty.size()},
                          {nodes.data(), nodes.data() + nodes.size()},
                          std::move(start),
                          tol,
                          max_iter};
    std::vector<Row> rows;
    {
        const py::gil_scoped_release released;
        rows = solve(data, problem, n_threads, vector_path, raise_pending_signals);
    }
    return to_csr_and_residuals(rows);
}

py::tuple solve_dense(const py::array& matrix, const Array<double>& penalty, const Array<int>& nodes, double tol,
                      int max_iter, int n_threads, const std::string& vector_path,
                      const std::optional<Csr>& start) {
    return solve_released(view(matrix), penalty, nodes, tol, max_iter, n_threads, vector_path,
                          start ? from_csr(*start) : std::vector<Row>());
}

py::tuple solve_sparse(const Lines& by_row, const Lines& by_column, const Array<double>& mean,
                       const Array<double>& deviation, const Array<double>& scale, const Array<double>& penalty,
                       const Array<int>& nodes, double tol, int max_iter, int n_threads,
                       const std::string& vector_path) {
    const SparseRows rows{view(by_row), view(by_column), mean.data(), deviation.data(), scale.data()};
    const int p = rows.by_row.length;
    if (rows.by_column.lines != p || rows.by_column.length != rows.by_row.lines || mean.size() != p ||
        deviation.size() != p || scale.size() != p)
        throw py::value_error("The rows, the columns and their moments must describe one matrix.");
    return solve_released(rows, penalty, nodes, tol, max_iter, n_threads, vector_path, {});
}

py::tuple describe_columns(const Lines& by_column) {
    const Compressed columns = view(by_column);
    Array<double> means(columns.lines), deviations(columns.lines);
    double *mean = means.mutable_data(), *deviation = deviations.mutable_data();
    {
        const py::gil_scoped_release released;
        describe(columns, mean, deviation);
    }
    return py::make_tuple(means, deviations);
}

Array<std::int64_t> pursue_arrays(const Array<float>& gram, const Array<float>& projections, int max_active,
                                  float min_gain, float damping, int n_threads) {
    const int n_latents = view(gram).size();
    if (projections.ndim() != 2 || projections.shape(1) != n_latents || max_active < 1)
        throw py::value_error("There must be one projection for each row and latent, and max_active must be positive.");
    Array<std::int64_t> chosen({projections.shape(0), static_cast<py::ssize_t>(max_active)});
    const auto n_rows = static_cast<std::size_t>(projections.shape(0));
    const Pursuit pursuit{gram.data(), projections.data(), n_rows, n_latents, max_active, min_gain, damping};
    std::int64_t* indices = chosen.mutable_data();
    {
        const py::gil_scoped_release released;
        pursue(pursuit, indices, *available_kernels().front(), n_threads, raise_pending_signals);
    }
    return chosen;
}

}  // namespace

PYBIND11_MODULE(_solver, module) {
    module.def("vector_paths", &vector_paths, "The vector paths that this processor can run, fastest first.");
    module.def("solve", &solve_dense, "Returns CSR indptr, indices and values, and each row's KKT residual.",
               py::arg("matrix"), py::arg("penalty"), py::arg("nodes"), py::kw_only(), py::arg("tol"),
               py::arg("max_iter"), py::arg("n_threads"), py::arg("vector_path"), py::arg("start"));
    module.def("solve_sparse", &solve_sparse, "The same, for the scaled and centred columns of sparse rows.",
               py::arg("by_row"), py::arg("by_column"), py::arg("mean"), py::arg("deviation"), py::arg("scale"),
               py::arg("penalty"), py::arg("nodes"), py::kw_only(), py::arg("tol"), py::arg("max_iter"),
               py::arg("n_threads"), py::arg("vector_path"));
    module.def("describe", &describe_columns, "Returns each sparse column's mean and standard deviation.",
               py::arg("by_column"));
    module.def("pursue", &pursue_arrays, "Returns the latents that a greedy pursuit chooses for each row.",
               py::arg("gram"), py::arg("projections"), py::kw_only(), py::arg("max_active"), py::arg("min_gain"),
               py::arg("damping"), py::arg("n_threads"));
}
