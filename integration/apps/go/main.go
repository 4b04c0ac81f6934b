// Command apps runs the reference implementations that are written in Go.
//
//	apps serve mcp|mcpsse|tusd ADDRESS FOLDER
//	apps call mcp|mcpsse URL
//
// A server ends with its input. call opens one session, and prints the backend of each of three calls in it.
package main

import (
	"context"
	"crypto/rand"
	"fmt"
	"io"
	"log"
	"net/http"
	"os"
	"time"

	"github.com/modelcontextprotocol/go-sdk/mcp"
	"github.com/tus/tusd/v2/pkg/filestore"
	tusd "github.com/tus/tusd/v2/pkg/handler"
)

var implementation = &mcp.Implementation{Name: "test", Version: "1"}

func main() {
	if os.Args[1] == "call" {
		call(os.Args[2], os.Args[3])
		return
	}
	app, address, folder := os.Args[2], os.Args[3], os.Args[4]
	server := func(*http.Request) *mcp.Server { return mcpServer(address) }
	handlers := map[string]http.Handler{
		"mcp":    mcp.NewStreamableHTTPHandler(server, nil),
		"mcpsse": mcp.NewSSEHandler(server, nil),
		"tusd":   tusHandler(address, folder),
	}
	go func() { log.Fatal(http.ListenAndServe(address, handlers[app])) }()
	_, _ = io.Copy(io.Discard, os.Stdin)
}

func must(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func mcpServer(address string) *mcp.Server {
	server := mcp.NewServer(implementation, nil)
	where := &mcp.Tool{Name: "where", InputSchema: map[string]string{"type": "object"}}
	server.AddTool(where, func(context.Context, *mcp.CallToolRequest) (*mcp.CallToolResult, error) {
		return &mcp.CallToolResult{Content: []mcp.Content{&mcp.TextContent{Text: address}}}, nil
	})
	return server
}

func call(app, url string) {
	ctx, cancel := context.WithTimeout(context.Background(), 30*time.Second)
	defer cancel()
	var transport mcp.Transport = &mcp.StreamableClientTransport{Endpoint: url}
	if app == "mcpsse" {
		transport = &mcp.SSEClientTransport{Endpoint: url}
	}
	session, err := mcp.NewClient(implementation, nil).Connect(ctx, transport, nil)
	must(err)
	for range 3 {
		result, err := session.CallTool(ctx, &mcp.CallToolParams{Name: "where"})
		must(err)
		fmt.Println(result.Content[0].(*mcp.TextContent).Text)
	}
	must(session.Close())
}

// tusHandler gives its URLs under /files/, and takes requests with or without that. An
// upload with a project in its metadata gets an id in that folder, as tusd's hooks can give it.
func tusHandler(address, folder string) http.Handler {
	composer := tusd.NewStoreComposer()
	filestore.New(folder).UseIn(composer)
	handler, err := tusd.NewHandler(tusd.Config{
		BasePath:      "/files/",
		StoreComposer: composer,
		PreUploadCreateCallback: func(event tusd.HookEvent) (response tusd.HTTPResponse, changes tusd.FileInfoChanges, err error) {
			if project := event.Upload.MetaData["project"]; project != "" {
				changes.ID = project + "/" + rand.Text()
			}
			return response, changes, nil
		},
	})
	must(err)
	mux := http.NewServeMux()
	mux.Handle("/files/", http.StripPrefix("/files/", handler))
	mux.Handle("/", handler)
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Backend", address)
		mux.ServeHTTP(w, r)
	})
}
