package main

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/key"
)

func bodyCost(settings) error {
	const maxBody = 8 << 20
	line := `Here is the \"first\" step of the plan, which the café's owner wrote down for us.\n`
	turn := `{"role": "user", "content": "` + strings.Repeat(line, 12) + `"}`
	rows := [][]string{{"the key is at the end of", "100 kB", "1 MB", "8 MB"}}
	for _, source := range []key.Source{{Source: "json", Path: "user"}, {Source: "conversation"}} {
		chain, row := key.Compile([]key.Source{source}, key.Options{MaxBody: maxBody}), []string{source.String()}
		for _, size := range []int{1e5, 1e6, 8e6} {
			body := `{"messages": [` + strings.Repeat(turn+",", size/len(turn)) + turn + `], "model": "m", "user": "ann"}`
			var times []float64
			for range 2e8 / size {
				ctx, end := context.WithCancel(context.Background())
				r, start := httptest.NewRequestWithContext(ctx, http.MethodPost, "/", strings.NewReader(body)), time.Now()
				found := chain.Read(r)
				times = append(times, time.Since(start).Seconds())
				// The memory goes back as the backend reads.
				_, err := io.Copy(io.Discard, r.Body)
				if end(); found == "" || err != nil {
					return fmt.Errorf("%s found no key in %d bytes: %w", source, size, err)
				}
			}
			row = append(row, fmt.Sprintf("%.2f ms", 1000*median(times)))
		}
		rows = append(rows, row)
	}
	printTable("Reading a key from a chat's body: the median time", rows)
	return nil
}
