package llm

import (
	"bufio"
	"bytes"
	"errors"
	"io"
	"mime"
	"mime/multipart"
	"net/http"
	"net/url"
	"slices"
	"strings"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/body"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/jsonscan"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/llm/catalog"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/llm/prompt"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/source"
)

// ReadCall reads what a request says to an LLM server. It puts back what it reads of the body.
func ReadCall(r *http.Request, maxBody int) (call prompt.Call) {
	if fetchesModel(r) {
		return call
	}
	if _, model, named := strings.Cut(r.URL.Path, "/models/"); named && r.Method == http.MethodGet {
		call.SetModel(model)
		call.IsLookup = true
		return call
	}
	if mayNameModel(r) {
		call = readBody(r, maxBody)
	}
	if call.Model == "" {
		call.SetModel(source.Query(r, "model"))
	}
	return call
}

// fetchesModel holds for a request that names a model so that a server gets it, or loses it. No list has a say in that.
func fetchesModel(r *http.Request) bool {
	return ollamaCommand(r) != "" || strings.HasSuffix(r.URL.Path, "/models/download")
}

// mayNameModel reports whether a request's body is worth reading. LLM servers take JSON under any content
// type, but uploads and gRPC streams are spared the wait for their bytes.
func mayNameModel(r *http.Request) bool {
	if source.MayHaveJSON(r) {
		return true
	}
	kind := strings.ToLower(r.Header.Get("Content-Type"))
	isRPC := strings.HasPrefix(kind, "application/grpc") || strings.HasPrefix(kind, "application/connect")
	return r.Body != nil && r.Body != http.NoBody && !isRPC && isModelPath(r.URL.Path)
}

// modelPaths has parts of the paths that take a model, besides those of chats, completions and embeddings.
var modelPaths = strings.Fields(`/audio/ /images/ /videos /rerank /score /classify /pooling /moderations
	/tokenize /detokenize /count_tokens /input_tokens /api/show`)

func isModelPath(path string) bool {
	return prompt.IsInference(path, true) || slices.ContainsFunc(modelPaths, func(part string) bool { return strings.Contains(path, part) })
}

func readBody(r *http.Request, maxBody int) (call prompt.Call) {
	held, isUnpacked := body.Unpacked(r, maxBody)
	if !isUnpacked {
		if source.Compressed(r.Header) {
			return call
		}
		held = body.Peek(r, maxBody)
	}
	kind, parameters, _ := mime.ParseMediaType(r.Header.Get("Content-Type"))
	if kind == "multipart/form-data" {
		call.SetModel(readFormModel(held, parameters["boundary"]))
		return call
	}
	scanner := jsonscan.New(skipByteOrderMark(held))
	call = prompt.Read(scanner, r.URL.Path, isLimit)
	if errors.Is(scanner.Err(), jsonscan.ErrTooDeep) {
		held.GiveUp(scanner.Err())
	}
	// curl sends JSON under this content type too.
	if kind == "application/x-www-form-urlencoded" && call.Model == "" && call.Prompt == nil && isModelPath(r.URL.Path) {
		call.SetModel(readEncodedModel(held))
	}
	if call.Prompt != nil && !held.Reserve(call.Prompt.Footprint()) {
		return prompt.Call{Model: call.Model, ModelAsSent: call.ModelAsSent}
	}
	return call
}

func isLimit(err error) bool {
	return errors.Is(err, body.ErrTooLong) || errors.Is(err, body.ErrNoMemory)
}

// readFormModel returns the field "model" of a multipart form, or "". It may come after the file.
func readFormModel(held body.Window, boundary string) string {
	form := multipart.NewReader(held.Reader(), boundary)
	for {
		part, err := form.NextPart()
		if err != nil {
			return ""
		}
		if part.FormName() != "model" {
			continue
		}
		name, err := io.ReadAll(io.LimitReader(part, catalog.MaxName))
		if err != nil {
			return ""
		}
		return strings.TrimSpace(string(name))
	}
}

// readEncodedModel returns the field "model" of a URL-encoded form, or "".
func readEncodedModel(held body.Window) string {
	form := bufio.NewReader(held.Reader())
	for atStart := true; ; {
		piece, err := form.ReadSlice('&')
		isWhole := err == nil || errors.Is(err, io.EOF)
		if value, isModel := bytes.CutPrefix(piece, []byte("model=")); isModel && atStart && isWhole {
			name, _ := url.QueryUnescape(strings.TrimSuffix(string(value), "&"))
			return strings.TrimSpace(name)
		}
		if err != nil && !errors.Is(err, bufio.ErrBufferFull) {
			return ""
		}
		// A long field comes in several pieces.
		atStart = err == nil
	}
}

// byteOrderMark is what PowerShell and some editors put before UTF-8.
const byteOrderMark = "\xef\xbb\xbf"

func skipByteOrderMark(text jsonscan.Source) jsonscan.Source {
	for offset := range len(byteOrderMark) {
		if piece, err := text.At(offset); err != nil || piece[0] != byteOrderMark[offset] {
			return text
		}
	}
	return afterMark{text}
}

type afterMark struct{ text jsonscan.Source }

// At implements jsonscan.Source.
func (a afterMark) At(offset int) ([]byte, error) { return a.text.At(offset + len(byteOrderMark)) }
