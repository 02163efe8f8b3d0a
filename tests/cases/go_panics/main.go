package main

import (
	"fmt"
	"runtime"
)

// All calls are made on one thread.
func init() { runtime.LockOSThread() }

//go:noinline
func t_fail(p *int, n int) int {
	if n < 0 {
		panic("negative")
	}
	return *p + n
}

//go:noinline
func t_middle(p *int, n int) int { return t_fail(p, n) + 1 }

//go:noinline
func t_after(n int) { fmt.Println("after", n) }

//go:noinline
func t_try(p *int, n int) (result int) {
	// A defer in a loop is not open-coded: it runs once the panic is recovered and its frames are gone.
	for i := 0; i < 1; i++ {
		defer t_after(n)
	}
	defer func() {
		if problem := recover(); problem != nil {
			fmt.Println(problem)
			result = -1
		}
	}()
	return t_middle(p, n)
}

func main() {
	ten := 10
	fmt.Println(t_try(&ten, -5), t_try(nil, 1), t_try(&ten, 2))
}
