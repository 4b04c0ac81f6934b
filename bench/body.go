package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/balance"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/llm"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/llm/prompt"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/source"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/workload"
)

// bodyCost reads bodies of the usual size, of ten times that, and of nearly the most that is read.
func bodyCost(settings) error {
	line := `Here is the \"first\" step of the plan, which the café's owner wrote down for us.\n`
	turn := `{"role": "user", "content": "` + strings.Repeat(line, 12) + `"}`
	chat := func(size int) string {
		return `{"messages": [` + strings.Repeat(turn+",", size/len(turn)) + turn + `], "model": "m", "user": "ann"}`
	}
	user := source.Source{Source: "json", Path: "user"}
	rows := [][]string{{"", "100 kB", "1 MB", "8 MB"}}
	for _, c := range []struct {
		name   string
		source source.Source
		body   func(size int) string
	}{
		{"json user, at the end of a chat", user, chat},
		{"json user, which is all of the body", user, func(size int) string { return `{"user": "` + strings.Repeat("x", size) + `"}` }},
		{"json user, after arrays nested 250 deep", user, func(size int) string {
			return `{"a": [` + strings.Repeat(strings.Repeat("[", 250)+strings.Repeat("]", 250)+",", size/501) + `0], "user": "ann"}`
		}},
		{"conversation", source.Source{Source: "conversation"}, chat},
		{"prompt, with the choice among 16 members", source.Source{Source: "prompt"}, chat},
	} {
		row := []string{c.name}
		for _, size := range []int{1e5, 1e6, 8e6} {
			cell, err := timeBody(c.source, c.body(size))
			if err != nil {
				return fmt.Errorf("%s, %d bytes: %w", c.name, size, err)
			}
			row = append(row, cell)
		}
		rows = append(rows, row)
	}
	printTable("Reading a key from a body: the median time, and the bytes allocated for each of the body's", rows)
	return nil
}

func timeBody(parsed source.Source, body string) (string, error) {
	chain := source.Compile([]source.Source{parsed}, source.Options{MaxBody: 8 << 20})
	pool, servers := workload.NewSimulation(balance.DefaultRule(), 1, slices.Repeat([]float64{1}, 16)...), newPromptServers(16)
	// Members that know nothing of a prompt are searched longest.
	for i := range 16 * 100 {
		other := prompt.NewBuilder()
		other.Add([]byte(strings.Repeat(strconv.Itoa(i), 10_000)))
		job := servers[i%16].Start(other.Prompt(), "")
		job.End()
	}
	var times []float64
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	for range 2e8 / len(body) {
		ctx, end := context.WithCancel(context.Background())
		r, start := httptest.NewRequestWithContext(ctx, http.MethodPost, "/", strings.NewReader(body)), time.Now()
		var call prompt.Call
		var given source.Given
		if chain.Prompt != source.NoSource {
			call = llm.ReadCall(r, len(body))
			given.PromptKey = call.Prompt.Key
		}
		found := chain.Find(r, given)
		if call.Prompt != nil {
			job := servers[prompt.Pick(pool.Balancer, servers, call.Prompt, pool.Request(found.Text)).Member].Start(call.Prompt, "")
			job.End()
		}
		times = append(times, time.Since(start).Seconds())
		_, err := io.Copy(io.Discard, r.Body)
		if end(); found.Text == "" || err != nil {
			return "", errors.Join(errors.New("no key"), err)
		}
		// The end of a request gives its memory back on another goroutine.
		runtime.Gosched()
	}
	runtime.ReadMemStats(&after)
	return fmt.Sprintf("%.2f ms, %.1f", 1000*median(times), float64(after.TotalAlloc-before.TotalAlloc)/float64(len(times)*len(body))), nil
}
