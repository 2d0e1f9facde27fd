// Part of kernels_descent.hpp.

float sum_lanes(Vec values) {
    float lanes[kLanes];
    store(lanes, values);
    for (int half = kLanes / 2; half; half /= 2)
        for (int l = 0; l < half; ++l) lanes[l] += lanes[l + half];
    return lanes[0];
}

// Anderson acceleration: x moves to the mix of the last few sweeps' results whose steps cancel best.
class Extrapolation {
public:
    explicit Extrapolation(const Panels& panels) : panels_(panels), n_(panels.count * kLanes) {}

    void before_sweep() { std::copy_n(panels_.x, n_, step(seen_ % kDepth)); }

    void after_sweep() {
        const int now = seen_++ % kDepth, depth = std::min(seen_, kDepth);
        Vec sums[kDepth];
        for (Vec& sum : sums) sum = splat(0);
        for (int j = 0; j < n_; j += kLanes) {
            const Vec x = load(panels_.x + j), moved = mul(sub(x, load(step(now) + j)), load(panels_.diagonal + j));
            store(step(now) + j, moved);
            store(result(now) + j, x);
            for (int k = 0; k < kDepth; ++k) sums[k] = mul_add(moved, load(step(k) + j), sums[k]);
        }
        for (int k = 0; k < depth; ++k) products_[k][now] = products_[now][k] = sum_lanes(sums[k]);
        float shares[kDepth];
        if (depth < 2 || !find_shares(depth, shares)) return;
        for (int j = 0; j < n_; j += kLanes) {
            const Vec x = load(result(now) + j);
            Vec mixed_x = x;
            for (int k = 0; k < depth; ++k) {  // as differences, which round far less
                mixed_x = mul_add(splat(shares[k]), sub(load(result(k) + j), x), mixed_x);
            }
            store(panels_.x + j, mixed_x);
        }
    }

private:
    float* step(int k) const { return panels_.history + k * n_; }
    float* result(int k) const { return step(kDepth + k); }

    // Solves products * shares = 1 by Gauss-Jordan elimination and scales the shares to a sum of 1.
    bool find_shares(int depth, float* shares) const {
        double system[kDepth][kDepth + 1], total = 0;
        for (int a = 0; a < kDepth; ++a) {
            for (int b = 0; b < kDepth; ++b)
                system[a][b] = a < depth && b < depth ? products_[a][b] * (a == b ? 1.0001 : 1) : a == b;
            system[a][kDepth] = a < depth;
        }
        for (int a = 0; a < kDepth; ++a) {
            if (!(system[a][a] > 0)) return false;
            const double inverse = 1 / system[a][a];
            for (int c = a + 1; c <= kDepth; ++c) {
                system[a][c] *= inverse;
                for (int b = 0; b < kDepth; ++b)
                    if (b != a) system[b][c] -= system[b][a] * system[a][c];
            }
        }
        for (int a = 0; a < depth; ++a) total += system[a][kDepth];
        for (int a = 0; a < depth; ++a) shares[a] = static_cast<float>(system[a][kDepth] / total);
        return true;
    }

    const Panels& panels_;
    const int n_;
    int seen_ = 0;
    double products_[kDepth][kDepth] = {};
};
