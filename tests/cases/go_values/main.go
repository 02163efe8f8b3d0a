package main

import (
	"errors"
	"fmt"
	"runtime"
	"syscall"
)

type item struct {
	id     int32
	name   string
	weight float64
}

// All calls are made on one thread.
func init() { runtime.LockOSThread() }

//go:noinline
func t_scalars(a int8, x float32, ok bool, b uint64, z complex128) float64 {
	return float64(a) + float64(x) + imag(z)
}

//go:noinline
func t_text(text string, numbers []int16, words []string) (string, []int16) {
	return text[1:], numbers[:len(words)]
}

//go:noinline
func t_struct(it item, n int) item { return item{it.id + int32(n), it.name[:2], it.weight * 2} }

//go:noinline
func (it item) t_method(n int) int { return int(it.id) + n }

//go:noinline
func t_stack(a, b, c, d string, pair [2]int, e string, last int) (swapped [2]int, n int) {
	return [2]int{pair[1], pair[0]}, len(a+b+c+d+e) + last
}

//go:noinline
func t_blank(_ int, n int, _ string, text string) int { return n + len(text) }

//go:noinline
func t_error(n int) (int, error) {
	switch n {
	case 0:
		return 0, errors.New("zero")
	case 1:
		return 0, fmt.Errorf("open: %w", syscall.ENOENT)
	case 2:
		return -1, syscall.ENOENT
	}
	return 2 * n, nil
}

//go:noinline
func t_any(value interface{}, apply func(int) int) bool { return value == nil || apply == nil }

func double(n int) int { return 2 * n }

func main() {
	fmt.Println(t_scalars(-3, 0.5, true, 1<<63, 1+2i))
	fmt.Println(t_text("xžluť", []int16{1, -2, 3}, []string{"a", "bc"}))
	fmt.Println(t_struct(item{7, "seven", 1.25}, 1))
	fmt.Println(item{7, "seven", 1.25}.t_method(3))
	fmt.Println(t_stack("a", "b", "c", "d", [2]int{1, 2}, "spilled", 100))
	fmt.Println(t_blank(1, 2, "three", "four"))
	for n := 0; n < 4; n++ {
		fmt.Println(t_error(n))
	}
	fmt.Println(t_any("text", double), t_any(int16(-300), nil), t_any(nil, nil), t_any(&item{}, nil))
}
