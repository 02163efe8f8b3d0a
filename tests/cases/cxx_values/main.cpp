#include <cstdio>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>
#include "t.h"
enum class Mode : unsigned char { Off, On = 200 };
struct Base { int id; };
struct Derived : Base { float weight; };
struct Owner { int id; ~Owner() { BARRIER(); } };
struct Holder { Owner owner; };
struct Tag {};

namespace geo {
struct Point {
    int x, y;
    T Point(int x, int y) : x(x), y(y) {}
    T Point operator+(const Point &other) const { Point sum = *this; sum.x += other.x; sum.y += other.y; return sum; }
    T int dot(Point other) const { return x * other.x + y * other.y; }
};
T int scale(int n) { return 2 * n; }
T double scale(double x) { return 2 * x; }
template <typename N> T N negate(N n) { return -n; }
}

T Mode t_mode(Mode mode) { return mode == Mode::On ? Mode::Off : Mode::On; }
T int &t_reference(int &n, const Derived &d) { return n += d.id; }
T Derived t_derived(Derived d) { d.id++; d.weight *= 2; return d; }
T Holder t_hidden(int before, Holder h, int after) { return Holder{{h.owner.id + before + after}}; }
T int t_tag(int before, Tag, int after) { return before - after; }
T std::string t_string(std::string copy, const std::string &reference, int n) { return copy + reference + char('0' + n); }
T std::string_view t_view(std::string_view text, size_t n) { return text.substr(0, n); }
T std::vector<int> t_vector(const std::vector<int> &v, std::vector<std::string> words) { return {v.back(), int(words.size())}; }
T std::optional<int> t_optional(std::optional<int> n, const std::optional<std::string> &text) {
    return n && !text ? std::optional(*n + 1) : std::nullopt;
}
T int t_smart(std::unique_ptr<int> only, const std::shared_ptr<int> &shared, int n) { return !only + !shared + n; }

int main() {
    geo::Point p(1, 2);
    std::printf("%d\n", (p + p).dot(p));
    std::printf("%d\n", geo::scale(4));
    std::printf("%g\n", geo::scale(0.25));
    std::printf("%ld\n", geo::negate(7L));
    std::printf("%d\n", int(t_mode(Mode::On)));
    int n = 5;
    std::printf("%d\n", t_reference(n, {{3}, 1.5f}));
    std::printf("%d\n", t_derived({{3}, 1.5f}).id);
    std::printf("%d\n", t_hidden(1, {{20}}, 300).owner.id);
    std::printf("%d\n", t_tag(9, {}, 2));
    std::puts(t_string("short", " and one too long for the small buffer ", 7).c_str());
    std::printf("%zu\n", t_view("only a part", 4).size());
    std::printf("%zu\n", t_vector({1, -2, 3}, {"a", "", "a word that is stored on the heap"}).size());
    std::printf("%d\n", *t_optional(41, std::nullopt));
    std::printf("%d\n", t_optional(std::nullopt, "text").has_value());
    std::printf("%d\n", t_smart(nullptr, nullptr, 5));
}
