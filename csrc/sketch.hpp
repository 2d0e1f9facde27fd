// The one pass over a stored matrix, which checks it and packs its rows.
#pragma once

#include "matrix.hpp"
#include "packed_rows.hpp"
#include "team.hpp"

namespace netinterp {

class Sketch {
public:
    // Throws std::invalid_argument unless the matrix is finite and symmetric.
    Sketch(const Matrix& matrix, const Kernels& kernels, Team& team);

    const PackedRows& rows() const { return rows_; }
    const float* largest() const { return rows_.largest(); }
    const double* diagonal() const { return diagonal_.data(); }

private:
    PackedRows rows_;
    std::vector<double> diagonal_;
};

}  // namespace netinterp
