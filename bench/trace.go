package main

import (
	"cmp"
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/jsonscan"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/llm/prompt"
)

// llmRequest is a line of a trace. Equal ids of blocks mean equal prompts up to that block.
type llmRequest struct {
	Milliseconds float64 `json:"timestamp"`
	Input        int     `json:"input_length"`
	Output       int     `json:"output_length"`
	Blocks       []int   `json:"hash_ids"`

	prompt *prompt.Prompt
}

type trace struct {
	requests []*llmRequest
	// In chats the first block is the system prompt and each further one a message. Otherwise all are one message.
	chats bool
	// reading is how long the prompts would take to read if all caches were one, and ceiling the share of tokens that this would have.
	reading time.Duration
	ceiling float64
}

func loadTrace(file string, chats bool) (*trace, error) {
	t := &trace{chats: chats}
	if file == "" {
		t.makeUp()
	} else {
		text, err := os.ReadFile(file)
		if err != nil {
			return nil, err
		}
		for number, line := range strings.Split(string(text), "\n") {
			r := new(llmRequest)
			if strings.TrimSpace(line) == "" {
				continue
			}
			if err := json.Unmarshal([]byte(line), r); err != nil || r.Input <= 0 || len(r.Blocks) == 0 {
				return nil, fmt.Errorf("%s:%d: want a JSON object with timestamp, input_length, output_length and hash_ids", file, number+1)
			}
			t.requests = append(t.requests, r)
		}
	}
	slices.SortStableFunc(t.requests, func(a, b *llmRequest) int { return cmp.Compare(a.Milliseconds, b.Milliseconds) })
	if len(t.requests) < 10 || t.requests[len(t.requests)-1].Milliseconds <= 0 {
		return nil, fmt.Errorf("%s: want ten requests or more, spread over some time", file)
	}
	whole, score := blockCache{size: gpus * cacheBlocks}, firstTokens{of: t}
	for i, r := range t.requests {
		cached := whole.use(r)
		score.add(i, 0, cached)
		r.prompt, t.reading = prompt.Read(jsonscan.New(jsonscan.Bytes(t.body(r))), "", func(error) bool { return false }).Prompt, t.reading+time.Duration(r.Input-cached)*readToken
	}
	t.ceiling = score.cachedShare()
	return t, nil
}

// makeUp has each request open a new chat or document, or go on with one of the last few hundred.
func (t *trace) makeUp() {
	random, lastBlock, clock := rand.New(rand.NewPCG(1, 1)), 0, 0.0
	for len(t.requests) < 3000 {
		blocks, more := []int(nil), 2+int(20*random.ExpFloat64())
		if earlier := len(t.requests) - 1 - random.IntN(400); earlier >= 0 && random.IntN(3) == 0 {
			blocks, more = t.requests[earlier].Blocks, 1+random.IntN(3)
			blocks = slices.Clone(blocks[:len(blocks)-1])
		} else if t.chats {
			blocks = []int{0}
		}
		for range more {
			lastBlock++
			blocks = append(blocks, lastBlock)
		}
		clock += random.ExpFloat64()
		t.requests = append(t.requests, &llmRequest{Milliseconds: clock, Input: len(blocks)*blockTokens - random.IntN(blockTokens), Output: 1 + random.IntN(600), Blocks: blocks})
	}
}

// body is a request as a client would send it.
func (t *trace) body(r *llmRequest) []byte {
	var messages []message
	for i, block := range r.Blocks {
		text := strings.Repeat(fmt.Sprintf("%07d ", block), blockTokens*tokenBytes/8)
		text = text[:min(len(text), max(r.Input-i*blockTokens, 0)*tokenBytes)]
		switch {
		case t.chats && i == 0:
			messages = append(messages, message{"system", text})
		case t.chats || i == 0:
			messages = append(messages, message{"user", text})
		default:
			messages[0].Content += text
		}
	}
	body, _ := json.Marshal(map[string]any{"model": "m", "messages": messages})
	return body
}

// arrival stretches the trace so that reading would take a share of the servers' time if all caches were one.
func (t *trace) arrival(request int, load float64) time.Duration {
	return time.Duration(t.requests[request].Milliseconds / t.requests[len(t.requests)-1].Milliseconds * float64(t.reading) / gpus / load)
}

// firstTokens scores a run, but for its first tenth.
type firstTokens struct {
	of                      *trace
	requests, input, cached int
	waited                  time.Duration
}

func (s *firstTokens) add(request int, wait time.Duration, cachedTokens int) {
	if request >= len(s.of.requests)/10 {
		s.requests, s.input, s.cached, s.waited = s.requests+1, s.input+s.of.requests[request].Input, s.cached+cachedTokens, s.waited+wait
	}
}

func (s *firstTokens) mean() time.Duration  { return s.waited / time.Duration(s.requests) }
func (s *firstTokens) cachedShare() float64 { return float64(s.cached) / float64(s.input) }

func (s *firstTokens) String() string {
	return fmt.Sprintf("%.2f s, %s", s.mean().Seconds(), percent(s.cachedShare()))
}
